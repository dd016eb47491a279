"""The polynomial SVM: fitted by scikit-learn, scored in torch from its support vectors."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from sklearn.model_selection import StratifiedKFold
from sklearn.svm import SVC
from torch import Tensor

from engine.settings import Settings
from engine.vocabulary import Flags, Floats

FOLDS = 3
SCORING_ROWS = 1024
MAX_ITERATIONS = 2_000_000  # a bound for settings on which the solver would not converge


@dataclass(frozen=True)
class Svm:
    """A score above zero flags a token."""

    support: Tensor  # [vectors, width], already times the kernel's gamma
    weights: Tensor  # [vectors]
    terms: Tensor  # intercept, the kernel's constant, its degree

    @classmethod
    def fit(cls, inputs: Floats, failed: Flags, settings: Settings, constant: float) -> Self:
        gamma = 1 / (inputs.shape[1] * (float(inputs.var()) or 1))  # scikit-learn's "scale"
        # Without balanced weights, a class of a few percent is never predicted.
        svc = SVC(
            kernel="poly",
            C=settings.svm_c,
            degree=settings.svm_degree,
            gamma=gamma,
            coef0=constant,
            class_weight="balanced",
            max_iter=MAX_ITERATIONS,
        ).fit(inputs, failed)
        terms = [svc.intercept_[0], constant, settings.svm_degree]
        parts = (svc.support_vectors_ * gamma, svc.dual_coef_[0], terms)
        return cls(*(torch.tensor(part, dtype=torch.float32) for part in parts))

    def score(self, inputs: Tensor) -> Tensor:
        intercept, constant, degree = self.terms.tolist()
        support, weights = self.support.to(inputs.device), self.weights.to(inputs.device)
        kernels = (
            (rows @ support.T).add_(constant).pow_(int(degree))
            for rows in inputs.split(SCORING_ROWS)
        )
        return torch.cat([kernel @ weights + intercept for kernel in kernels])


def cross_validated_scores(
    inputs: Floats, failed: Flags, settings: Settings, constant: float
) -> Floats:
    """Each row's score from an SVM that was fitted without it."""
    scores = np.empty(len(inputs), dtype=np.float32)
    folds = StratifiedKFold(FOLDS, shuffle=True, random_state=settings.seed)
    for train, test in folds.split(inputs, failed):
        svm = Svm.fit(inputs[train], failed[train], settings, constant)
        scores[test] = svm.score(torch.from_numpy(inputs[test])).numpy()
    return scores
