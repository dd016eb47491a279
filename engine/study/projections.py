"""One pass over the vocabulary that gives every ablation its features."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import torch
from torch import Tensor

from glitchprober.engine.detect.classifier import obstacle_to_fitting
from glitchprober.engine.detect.features import HOOK_NAMES, FeatureReader, available_features
from glitchprober.engine.detect.pca import Pca
from glitchprober.engine.detect.strategies import draw_sample
from glitchprober.engine.detect.svm import Svm
from glitchprober.engine.jobs.job import Job
from glitchprober.engine.model import hardware
from glitchprober.engine.model.hook_points import HookPoints
from glitchprober.engine.model.language_model import LanguageModel
from glitchprober.engine.probes.batching import block_size
from glitchprober.engine.records.vocabulary import Ids
from glitchprober.engine.runs.folder import Arrays
from glitchprober.engine.runs.results import Results
from glitchprober.engine.steps import Steps, in_background, result_of

MOST_COMPONENTS = 250
NO_PCA = "no-pca"


@dataclass(frozen=True)
class Variant:
    kinds: tuple[str, ...]
    seed: int

    @property
    def name(self) -> str:
        return f"{'+'.join(self.kinds)}@{self.seed}"


class Projections:
    """The paper's features of every token under several PCAs, and a score without any."""

    def __init__(self, model: LanguageModel, truth: Results, seeds: list[int], job: Job) -> None:
        self._model, self._truth, self._job, self._run = model, truth, job, truth.run
        self.settings = truth.manifest.settings.model_copy(update={"strategy": "paper"})
        layers = truth.manifest.key_layers
        self.ids: Ids = np.flatnonzero(truth.tested)
        points = HookPoints(model.module, layers)
        found = {
            k: available_features(points, layers, k) for k in self.settings.features.split(",")
        }
        self._hooks = {kind: found[kind] for kind in HOOK_NAMES if found.get(kind)}
        names = [name for names in self._hooks.values() for name in names]
        self._reader = FeatureReader(points, names, ["last"], truth.manifest.probe)
        sets = (combinations(self._hooks, size) for size in range(1, len(self._hooks) + 1))
        self.feature_sets = [Variant(kinds, seeds[0]) for same in sets for kinds in same]
        self.by_seed = [Variant(tuple(self._hooks), seed) for seed in seeds] if names else []
        self.folder = f"evaluation/{len(seeds)}-seeds"
        self.table: Arrays = {}  # by a variant's name, and NO_PCA: one row for each of `ids`
        self.width = 0  # of the features before any PCA

    def compute(self) -> Steps[None]:
        if not self.by_seed:
            return
        pcas = yield from self._pcas()
        self.width = sum(axes.shape[1] for axes in pcas[self.by_seed[0].name].axes.values())
        size = block_size(self._truth.manifest.probe, self._model)
        chunks: list[Arrays] = []
        svm, is_fitted = None, False
        while (done := sum(len(chunk["ids"]) for chunk in chunks)) < len(self.ids):
            name = f"{self.folder}/features-{done:06d}"
            if (stored := self._run.read(name)) is None:
                if not is_fitted:
                    svm, is_fitted = (yield from self._fit_without_pca()), True
                self._job.stage("capture", done, len(self.ids))
                stored = yield from self._project(self.ids[done : done + size], pcas, svm)
                self._run.write(name, **stored)
            chunks.append(stored)
        self._job.stage("capture", done, done)
        self.table = {key: np.concatenate([chunk[key] for chunk in chunks]) for key in chunks[0]}

    def _pcas(self) -> Steps[dict[str, Pca]]:
        """Each on the rows that a scan with its seed would take."""
        pcas, raw, raw_seed = {}, {}, None
        for variant in dict.fromkeys(self.feature_sets + self.by_seed):
            file = f"{self.folder}/pca-{variant.name}"
            if stored := self._run.read(file):
                pcas[variant.name] = Pca.from_arrays(stored, self._model.device)
                continue
            for stale in self._run.path.glob(f"{self.folder}/f*"):  # features and fits rest on it
                stale.unlink()
            if raw_seed != variant.seed:
                settings = self.settings.model_copy(update={"seed": variant.seed})
                sample, _, rows = draw_sample(self.ids, settings)
                raw, raw_seed = (yield from self._raw(sample[:rows])), variant.seed
            components = max(
                self.settings.components, MOST_COMPONENTS * (variant == self.by_seed[0])
            )
            chosen = {name: raw[name] for kind in variant.kinds for name in self._hooks[kind]}
            pcas[variant.name] = Pca.fit(chosen, components)
            self._run.write(file, **pcas[variant.name].arrays())
            yield
        return pcas

    def _fit_without_pca(self) -> Steps[Svm | None]:
        """None if the sample's raw features do not fit in memory, as they did not in the paper."""
        sample = draw_sample(self.ids, self.settings)[0]
        failed = self._truth.failed[sample]
        free = min(map(hardware.free_memory, (self._model.device, torch.device("cpu"))))
        needed = 4 * len(sample) * (4 * self.width + 4 * len(sample))  # with working copies
        if needed > free or obstacle_to_fitting(failed, 0):
            return None
        inputs = torch.cat(list((yield from self._raw(sample)).values()), 1).cpu().numpy()
        svm = yield from result_of(in_background(lambda: Svm.fit(inputs, failed, self.settings, 0)))
        return Svm(*(part.to(self._model.device) for part in vars(svm).values()))

    def _project(self, ids: Ids, pcas: dict[str, Pca], svm: Svm | None) -> Steps[Arrays]:
        parts: dict[str, list[Tensor]] = defaultdict(list)
        for raw in self._batches(ids):
            for name, pca in pcas.items():
                parts[name].append(pca.project(raw))
            inputs = torch.cat(list(raw.values()), 1)
            parts[NO_PCA].append(svm.score(inputs) if svm else inputs[:, 0] * torch.nan)
            yield
        return {name: torch.cat(rows).cpu().numpy() for name, rows in parts.items()} | {"ids": ids}

    def _raw(self, ids: Ids) -> Steps[dict[str, Tensor]]:
        batches = []
        for batch in self._batches(ids):
            batches.append(batch)
            self._job.stage("capture")
            yield
        return {name: torch.cat([b.pop(name) for b in batches]) for name in list(batches[0])}

    def _batches(self, ids: Ids) -> Iterator[dict[str, Tensor]]:
        batch: dict[str, Tensor] = {}

        def sink(_: str, name: str, values: Tensor) -> None:
            batch[name] = values.to(self._model.device, torch.float32, copy=True)

        for _ in self._reader.read_all(self._model, ids.tolist(), sink):
            yield dict(batch)
