"""The polynomial SVM: fitted by scikit-learn, scored in torch from its support vectors."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from glitchprober.engine.records.vocabulary import Flags, Floats
from glitchprober.engine.settings import Settings

FOLDS = 3
RECALL_WEIGHT = 4  # the F-score's beta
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
        from sklearn.svm import SVC  # slow, and a small scan has no use for it

        gamma = 1 / (inputs.shape[1] * (float(inputs.var()) or 1))  # scikit-learn's "scale"
        is_wide = inputs.shape[1] > max(len(inputs), 2048)  # then one large product is far faster
        given = inputs
        if is_wide:
            rows = torch.from_numpy(inputs)
            given = ((rows @ rows.T * gamma + constant) ** settings.svm_degree).numpy()
        # Without balanced weights, a class of a few percent is never predicted.
        svc = SVC(
            kernel="precomputed" if is_wide else "poly",
            C=settings.svm_c,
            degree=settings.svm_degree,
            gamma=gamma,
            coef0=constant,
            class_weight="balanced",
            max_iter=MAX_ITERATIONS,
        ).fit(given, failed)
        terms = [svc.intercept_[0], constant, settings.svm_degree]
        parts = (inputs[svc.support_] * gamma, svc.dual_coef_[0], terms)
        return cls(*(torch.tensor(part, dtype=torch.float32) for part in parts))

    def shifted(self, amount: float) -> Self:
        """With every score higher by `amount`."""
        return replace(self, terms=self.terms + torch.tensor([amount, 0, 0]))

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
    from sklearn.model_selection import StratifiedKFold

    scores = np.empty(len(inputs), dtype=np.float32)
    folds = StratifiedKFold(FOLDS, shuffle=True, random_state=settings.seed)
    for train, test in folds.split(inputs, failed):
        svm = Svm.fit(inputs[train], failed[train], settings, constant)
        scores[test] = svm.score(torch.from_numpy(inputs[test])).numpy()
    return scores


def screening_threshold(scores: Floats, failed: Flags) -> float:
    """Zero, or the lower threshold with the best F-score when a miss weighs more than an alarm."""
    order = np.argsort(-scores)
    found, flagged = np.cumsum(failed[order]), np.arange(1, len(scores) + 1)
    best = np.argmax(found / (RECALL_WEIGHT**2 * found[-1] + flagged))
    return min(0.0, float(scores[order][best : best + 2].mean()))
