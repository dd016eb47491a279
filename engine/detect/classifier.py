"""Trains an SVM for each feature set on the sample, and scores the other tokens with them."""

from concurrent.futures import Future
from dataclasses import fields
from functools import partial
from importlib import import_module

import numpy as np
import torch
from torch import Tensor

from glitchprober.engine.detect.screening import Screening, as_tensors
from glitchprober.engine.detect.strategies import STRATEGIES, sample_obstacle
from glitchprober.engine.detect.svm import FOLDS, Svm, cross_validated_scores, screening_threshold
from glitchprober.engine.records.vocabulary import Flags, Floats
from glitchprober.engine.runs.folder import Arrays, chunk, pack
from glitchprober.engine.runs.results import Results
from glitchprober.engine.steps import Steps, in_background, result_of

# Each part's weight in a feature set. Parts are first brought to the same total variance, so that
# one number can count for as much as a whole projection.
FEATURE_SETS: dict[str, dict[str, float]] = {
    "paper": {"last": 1},
    "no-logprob": {"last": 1, "token": 1, "indicator": 0.3},
    "extended": {"last": 0.05, "token": 0.05, "indicator": 0.025, "logprob": 1},
}
GAP_SCALE = 10  # per nat


class Classifier:
    def __init__(self, results: Results, screening: Screening, device: torch.device) -> None:
        self._results, self._run, self._device = results, results.run, device
        self._settings = results.manifest.settings
        self._screening = screening
        self._feature_sets = list(STRATEGIES[self._settings.strategy].feature_sets)
        self._indicator = torch.from_numpy(results.vocabulary.indicator).to(device)
        self._report: Arrays = {}  # the checkpoint's contents so far
        self._fitting: dict[str, Future[tuple[Svm, Floats]]] = {}
        self._svms: dict[str, Svm] = {}
        self.obstacle: str | None = None

    def start(self) -> None:
        """Once the sample is labelled. The fitting goes on beside the scan."""
        if (training := self._results.training) and (stored := self._run.read("classifier")):
            self._report, self.obstacle = stored, training.obstacle
            self._load_svms()
            return
        blocks = [i for i, b in enumerate(self._run.manifest.blocks) if b.stage == "sample"]
        chunks = [self._run.require(chunk("features", block)) for block in blocks]
        sample = {key: np.concatenate([c[key] for c in chunks]) for key in chunks[0]}
        failed = self._results.failed[sample["ids"]]
        self.obstacle = obstacle_to_fitting(failed, self._settings.components)
        feature_sets = [] if self.obstacle else self._feature_sets
        parts = self._parts(as_tensors(sample, self._device))
        self._report = {
            "about": pack({"feature_sets": feature_sets, "obstacle": self.obstacle}),
            "ids": sample["ids"],
            "plane": np.pad(sample["last"], ((0, 0), (0, 1)))[:, :2],
            "explained": self._screening.pcas["last"].explained.cpu().numpy(),
        }
        for name, values in parts.items():
            spread = values.var(0, correction=0).sum().sqrt().clamp(min=1e-12)
            self._report[f"mean/{name}"] = values.mean(0).cpu().numpy()
            self._report[f"spread/{name}"] = spread.cpu().numpy()
        import_module("sklearn.svm")  # here, since threads that import it together can deadlock
        for name in feature_sets:
            inputs = self._inputs(name, parts).cpu().numpy()
            self._fitting[name] = in_background(partial(self._fit, name, inputs, failed))
        if self.obstacle:
            self._run.write("classifier", **self._report)

    def wait(self) -> Steps[None]:
        for future in self._fitting.values():
            yield from result_of(future)
        yield from self.catch_up()

    def catch_up(self) -> Steps[None]:
        """Checkpoints the SVMs if they are ready, and scores the blocks that wait for them."""
        if self._fitting and all(future.done() for future in self._fitting.values()):
            for name, future in self._fitting.items():
                svm, self._report[f"sample/{name}"] = future.result()
                self._report |= {f"{k}/{name}": part.numpy() for k, part in vars(svm).items()}
            self._run.write("classifier", **self._report)
            self._fitting = {}
            self._load_svms()
        self._results.refresh_chunks()
        for block in sorted(self._results.labelled - self._results.scored) if self._svms else ():
            self._score_block(block)
            yield

    def flags(self, features: dict[str, Tensor]) -> list[bool]:
        return (self._score(self._feature_sets[0], features) > 0).tolist()

    def _score_block(self, block: int) -> None:
        planned = self._run.manifest.blocks[block]
        if planned.stage == "sample":
            rows = np.isin(self._report["ids"], planned.ids)
            ids = self._report["ids"][rows]
            scores = {name: self._report[f"sample/{name}"][rows] for name in self._svms}
            self._run.write(chunk("scores", block), ids=ids, **scores)
        elif planned.stage == "screen" and (stored := self._run.read(chunk("features", block))):
            features = as_tensors(stored, self._device)
            scores = {name: self._score(name, features).cpu().numpy() for name in self._svms}
            self._run.write(chunk("scores", block), ids=stored["ids"], **scores)

    def _score(self, feature_set: str, features: dict[str, Tensor]) -> Tensor:
        return self._svms[feature_set].score(self._inputs(feature_set, self._parts(features)))

    def _fit(self, feature_set: str, inputs: Floats, failed: Flags) -> tuple[Svm, Floats]:
        # The paper's kernel has no constant, so it is blind to terms of lower degree.
        arguments = (inputs, failed, self._settings, 0.0 if feature_set == "paper" else 1.0)
        svm, scores = Svm.fit(*arguments), cross_validated_scores(*arguments)
        if feature_set != "extended":
            return svm, scores
        threshold = screening_threshold(scores, failed)
        return svm.shifted(-threshold), scores - threshold

    def _load_svms(self) -> None:
        for name in [] if self.obstacle else self._feature_sets:
            arrays = {field.name: self._report[f"{field.name}/{name}"] for field in fields(Svm)}
            self._svms[name] = Svm(**as_tensors(arrays, self._device))

    def _parts(self, features: dict[str, Tensor]) -> dict[str, Tensor]:
        parts = features | {"indicator": self._indicator[features["ids"], None].clamp(max=2)}
        # Bounded, or the long tail of the logarithm would swamp the differences that matter.
        right, begun, likeliest = features["logprob"].unbind(1)
        gaps = (likeliest - right, likeliest - torch.maximum(right, begun))
        parts["logprob"] = torch.stack([right.exp(), *((GAP_SCALE * g).tanh() for g in gaps)], 1)
        del parts["ids"]
        return parts

    def _inputs(self, feature_set: str, parts: dict[str, Tensor]) -> Tensor:
        columns = []
        for name, weight in FEATURE_SETS[feature_set].items():
            mean = torch.from_numpy(self._report[f"mean/{name}"]).to(self._device)
            columns.append((parts[name] - mean) * (weight / float(self._report[f"spread/{name}"])))
        return torch.cat(columns, dim=1)


def obstacle_to_fitting(failed: Flags, components: int) -> str | None:
    """Why no SVM can be fitted on a sample with these labels."""
    if obstacle := sample_obstacle(len(failed), components):
        return obstacle
    for count, outcome in ((failed.sum(), "failed"), ((~failed).sum(), "passed")):
        if count < FOLDS:
            return f"{count} of the {len(failed)} sampled tokens {outcome}, and it takes {FOLDS}"
    return None
