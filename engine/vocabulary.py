"""What is known about each token before any is tested, and the verdicts it can get."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int64]
Floats = NDArray[np.float32]
Flags = NDArray[np.bool_]


class Verdict(IntEnum):
    """The numbers are stored in runs."""

    normal = 0
    fragile = 1
    glitch = 2
    untestable = 3
    unchecked = 4


@dataclass(frozen=True)
class Vocabulary:
    """One entry for each row of the embedding matrix."""

    texts: list[str]
    reasons: dict[int, str]  # why a token is untestable
    unreachable: Flags
    indicator: Floats  # how well trained the embedding looks; the median token has 1
    looks_untrained: Flags
    template_ids: list[int]  # control tokens that the chat template writes
    beyond_matrix: list[int]  # tokenizer ids that have no embedding row

    def __len__(self) -> int:
        return len(self.texts)

    def testable(self) -> Flags:
        flags = np.ones(len(self), dtype=bool)
        flags[list(self.reasons)] = False
        return flags
