"""How well a classifier's flags match the tests."""

from dataclasses import dataclass
from typing import Self

from glitchprober.engine.records.vocabulary import Flags


@dataclass(frozen=True)
class Confusion:
    """Positive means that the token fails the scan's probe."""

    true_positive: int
    false_positive: int
    false_negative: int
    true_negative: int

    @classmethod
    def of(cls, flagged: Flags, failed: Flags) -> Self:
        cells = (flagged & failed, flagged & ~failed, ~flagged & failed, ~flagged & ~failed)
        return cls(*(int(cell.sum()) for cell in cells))

    @property
    def precision(self) -> float | None:
        return _share(self.true_positive, self.false_positive)

    @property
    def recall(self) -> float | None:
        return _share(self.true_positive, self.false_negative)

    @property
    def f1(self) -> float | None:
        return _share(2 * self.true_positive, self.false_positive + self.false_negative)


def _share(right: int, wrong: int) -> float | None:
    return right / (right + wrong) if right + wrong else None
