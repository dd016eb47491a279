"""Tables 4, 6 and 7: the paper's detector with other features and settings, on stored labels."""

import time
from functools import partial
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel

from glitchprober.engine.detect.classifier import obstacle_to_fitting
from glitchprober.engine.detect.strategies import draw_sample
from glitchprober.engine.detect.svm import Svm
from glitchprober.engine.jobs.job import Job
from glitchprober.engine.records.vocabulary import Floats
from glitchprober.engine.runs.metrics import Confusion
from glitchprober.engine.runs.results import Results
from glitchprober.engine.runs.studies import Row
from glitchprober.engine.settings import Settings
from glitchprober.engine.steps import Steps, in_background, result_of
from glitchprober.engine.study.projections import MOST_COMPONENTS, NO_PCA, Projections, Variant

SVM_SETTINGS = ((0.1, 2), (0.5, 2), (0.5, 3), (1.0, 3))  # C, degree
SAMPLE_RATES = (0.1, 0.2, 0.3, 0.5, 0.7)
COMPONENTS = (10, 25, 75, 150, MOST_COMPONENTS)


class Fit(BaseModel, frozen=True):
    outside: Confusion  # the SVM's flags on the tokens outside the sample
    sample_failures: int
    seconds: float

    @property
    def validated(self) -> Confusion:
        """Once flagged tokens are tested, with the sample's failures counted as found."""
        found = self.sample_failures + self.outside.true_positive
        return Confusion(found, 0, self.outside.false_negative, 0)


class _Fits(BaseModel):
    fits: dict[str, Fit] = {}


class Ablations:
    """`costs` are the measured seconds to test a normal token, and a failing one."""

    def __init__(
        self, truth: Results, projections: Projections, costs: tuple[float, float], job: Job
    ) -> None:
        self._truth, self._projections, self._costs, self._job = truth, projections, costs, job
        self._record = f"{projections.folder}/fits"
        self._stored = truth.run.read_record(self._record, _Fits) or _Fits()
        self._whole = projections.by_seed[0]

    def fit(self, variant: Variant, **changes: Any) -> Steps[Fit | None]:
        """Algorithm 1 with these changes to the run's settings. None where it has no SVM."""
        settings = self._projections.settings.model_copy(update=changes | {"seed": variant.seed})
        numbers = (settings.sample_rate, settings.components, settings.svm_c, settings.svm_degree)
        key = f"{variant.name} {numbers}"
        if key not in self._stored.fits:
            self._job.stage("ablate", len(self._stored.fits), 0)
            inputs = self._projections.table[variant.name][:, : settings.components]
            fit = yield from result_of(in_background(partial(self._fit, inputs, settings)))
            if fit is None:
                return None
            self._stored.fits[key] = fit
            self._truth.run.write_record(self._record, self._stored)
        return self._stored.fits[key]

    def parts(self) -> Steps[list[Row]]:
        """Table 4. Memory is that of the features that the SVM is fitted on."""
        settings, projections = self._projections.settings, self._projections
        fit, scores = (yield from self.fit(self._whole)), projections.table[NO_PCA]
        raw = None if np.isnan(scores).any() else self._judge(scores, settings, 0)
        sampled = len(draw_sample(projections.ids, settings)[0])
        variants = (
            ("as printed", fit.validated if fit else None, settings.components),
            ("no validation", fit.outside if fit else None, settings.components),
            ("no PCA", raw.validated if raw else None, projections.width),
            ("neither", raw.outside if raw else None, projections.width),
        )
        return [
            {"variant": name, **figures(confusion), "feature_bytes": 4 * sampled * width}
            for name, confusion, width in variants
        ]

    def features_and_svms(self) -> Steps[list[Row]]:
        """Table 6 and figure 6: F1 before validation."""
        rows: list[Row] = []
        for variant in self._projections.feature_sets:
            for c, degree in SVM_SETTINGS:
                fit = yield from self.fit(variant, svm_c=c, svm_degree=degree)
                row: Row = {"features": " + ".join(variant.kinds), "c": c, "degree": degree}
                rows.append(
                    row
                    | figures(fit.outside if fit else None)
                    | {
                        "estimated_validation_seconds": self._validation_seconds(fit)
                        if fit
                        else None
                    }
                )
        return rows

    def sweep(self, setting: str, values: tuple[float, ...]) -> Steps[list[Row]]:
        """Table 7, and its like for the number of components."""
        rows: list[Row] = []
        for value in values:
            fit = yield from self.fit(self._whole, **{setting: value})
            rows.append(
                {setting: value, "f1_before_validation": fit.outside.f1 if fit else None}
                | figures(fit.validated if fit else None)
                | {"estimated_seconds": self._total_seconds(fit) if fit else None}
            )
        return rows

    def _fit(self, inputs: Floats, settings: Settings) -> Fit | None:
        ids, started = self._projections.ids, time.monotonic()
        sample = draw_sample(ids, settings)[0]
        failed, rows = self._truth.failed[sample], np.searchsorted(ids, sample)
        if obstacle_to_fitting(failed, settings.components):
            return None
        inputs = inputs - inputs[rows].mean(0)
        scores = Svm.fit(inputs[rows], failed, settings, 0).score(torch.from_numpy(inputs))
        return self._judge(scores.numpy(), settings, time.monotonic() - started)

    def _judge(self, scores: Floats, settings: Settings, seconds: float) -> Fit:
        ids, failed = self._projections.ids, self._truth.failed
        sample, rest, _ = draw_sample(ids, settings)
        outside = Confusion.of(scores[np.searchsorted(ids, rest)] > 0, failed[rest])
        return Fit(outside=outside, sample_failures=int(failed[sample].sum()), seconds=seconds)

    def _validation_seconds(self, fit: Fit) -> float:
        normal, failing = self._costs
        return fit.outside.false_positive * normal + fit.outside.true_positive * failing

    def _total_seconds(self, fit: Fit) -> float:
        """A pass for each token, the SVM, and the tests of the sample and the flagged."""
        normal, failing = self._costs
        passes = len(self._projections.ids) * normal + fit.sample_failures * (failing - normal)
        return passes + fit.seconds + self._validation_seconds(fit)


def figures(confusion: Confusion | None) -> Row:
    names = ("true_positive", "precision", "recall", "f1")
    return {name: getattr(confusion, name, None) for name in names}
