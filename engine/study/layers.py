"""Section 3 of the paper: how failed and normal tokens differ, layer by layer."""

from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from glitchprober.engine.detect.features import HOOK_NAMES, FeatureReader, available_features
from glitchprober.engine.detect.pca import Pca
from glitchprober.engine.errors import InputError
from glitchprober.engine.jobs.job import Job
from glitchprober.engine.model.hook_points import HookPoints
from glitchprober.engine.records.vocabulary import Verdict
from glitchprober.engine.runs.results import Results
from glitchprober.engine.runs.studies import Histogram, Plane, Study
from glitchprober.engine.settings import Settings
from glitchprober.engine.steps import Steps
from glitchprober.profiles.model import MATCHED_FIELDS, layers_at_relative_depth

BINS = 20


def study(results: Results, count: int, execution: Settings, job: Job) -> Steps[Study]:
    model = yield from job.models.load_for_run(results.run, execution, job)
    manifest, depth = results.manifest, model.config.num_hidden_layers
    rng = np.random.default_rng(manifest.settings.seed)
    groups = (results.failed, results.verdicts == Verdict.normal)
    ids = np.concatenate([rng.permutation(np.flatnonzero(group))[:count] for group in groups])

    points = HookPoints(model.module, list(range(depth)))
    sites = {
        name: (kind, layer)
        for kind in HOOK_NAMES
        for layer in range(depth)
        for name in available_features(points, [layer], kind)
    }
    if not sites:
        raise InputError(f"No attention pattern or MLP of {manifest.model} can be read.")
    parts: dict[tuple[str, int], list[Tensor]] = defaultdict(list)
    reader = FeatureReader(points, list(sites), ["last"], manifest.probe)
    for done in reader.read_all(
        model,
        ids.tolist(),
        lambda _, name, rows: parts[sites[name]].append(rows.to("cpu", copy=True)),
    ):
        job.stage("capture", done, len(ids))
        yield

    def features(kind: str, layer: int) -> Tensor:
        """[2 × count, width]: the failed tokens, then the normal ones."""
        return torch.cat(parts[kind, layer]).to(model.device, torch.float32)

    distances: dict[str, dict[int, float]] = defaultdict(dict)
    chance: dict[str, dict[int, float]] = defaultdict(dict)
    mixed = torch.from_numpy(rng.permutation(len(ids)))
    for kind, layer in sites.values():
        values = features(kind, layer)
        distances[kind][layer] = float(wasserstein(*values.chunk(2)).mean())
        chance[kind][layer] = float(wasserstein(*values[mixed].chunk(2)).mean())
        yield
    suggested = suggest_layers(distances, depth)
    shown = {  # for each kind, the layer to plot
        kind: max(by_layer, key=lambda layer: (layer in suggested, by_layer[layer]))
        for kind, by_layer in distances.items()
    }
    histogram = None
    if (layer := shown.pop("attention", -1)) >= 0:
        positions = len(manifest.probe.head_ids) + manifest.probe.positions
        histogram = _histogram(layer, features("attention", layer).unflatten(1, (-1, positions)))
    config = {name: getattr(model.config, name, None) for name in MATCHED_FIELDS}
    return Study(
        tokens=count,
        run_failures=int(results.failed.sum()),
        distances=distances,
        chance=chance,
        histogram=histogram,
        planes={kind: _plane(layer, features(kind, layer)) for kind, layer in shown.items()},
        key_layers=manifest.key_layers,
        suggested_layers=suggested,
        config={name: value for name, value in config.items() if isinstance(value, str | int)},
    )


def wasserstein(left: Tensor, right: Tensor) -> Tensor:
    """Between two equally large samples [rows, ...] of each single feature."""
    return (left.sort(0).values - right.sort(0).values).abs().mean(0)


def suggest_layers(distances: dict[str, dict[int, float]], depth: int) -> list[int]:
    """Section 4.3: the stretch with the largest distances, as long as the paper's and ending no
    later. Each kind of feature counts the same."""
    scores = np.zeros(depth)
    for by_layer in distances.values():
        scores[list(by_layer)] += np.array(list(by_layer.values())) / (max(by_layer.values()) or 1)
    usual = layers_at_relative_depth(depth)
    start = max(range(usual[0] + 1), key=lambda first: scores[first : first + len(usual)].sum())
    return list(range(start, start + len(usual)))


def _histogram(layer: int, patterns: Tensor) -> Histogram:
    """Of the head that differs most. `patterns` is [2 × count, heads, positions]."""
    head = int(wasserstein(*patterns.chunk(2)).mean(1).argmax())
    failed, normal = (
        np.histogram(group.clamp(0, 1).cpu().numpy(), BINS, (0, 1))[0].tolist()
        for group in patterns[:, head].chunk(2)
    )
    return Histogram(layer=layer, head=head, failed=failed, normal=normal)


def _plane(layer: int, values: Tensor) -> Plane:
    failed, normal = Pca.fit({"": values}, 2).add(None, "", values).chunk(2)
    return Plane(layer=layer, failed=failed.tolist(), normal=normal.tolist())
