"""What is known about each token before any is tested, and the verdicts it can get."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int64]
Floats = NDArray[np.float32]
Flags = NDArray[np.bool_]

Role = Literal["start", "stop", "pad", "template"]
ROLE_NAMES: dict[Role, str] = {
    "start": "the start token",
    "stop": "a stop token",
    "pad": "the pad token",
    "template": "a marker of the chat template",
}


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
    indicator: Floats  # how well trained the embedding looks; the median has 1; NaN on a server
    looks_untrained: Flags
    output_looks_untrained: Flags
    roles: dict[int, list[Role]]  # of the control tokens in use, also those without a row
    beyond_matrix: list[int]  # tokenizer ids that have no embedding row

    def __len__(self) -> int:
        return len(self.texts)

    @property
    def template_ids(self) -> list[int]:
        """Control tokens that the chat template writes."""
        marked = (token for token, roles in self.roles.items() if "template" in roles)
        return sorted(token for token in marked if token < len(self))

    def role_of(self, token: int) -> str:
        """In words. Empty for a token that has none."""
        return " and ".join(ROLE_NAMES[role] for role in self.roles.get(token, ()))

    def testable(self) -> Flags:
        flags = np.ones(len(self), dtype=bool)
        flags[list(self.reasons)] = False
        return flags


def is_readable(text: str) -> bool:
    """Whether a token might be a word or a name, and not a control byte or a run of debris."""
    return text.isprintable() and len(set(text)) > len(text) / 3 and len(text) > 1


def piece_as_text(piece: str) -> str:
    """A token as a vocabulary file writes it, such as ĠThe or ▁The, as it reads in text."""
    shifted = [byte for byte in range(256) if byte <= 32 or 127 <= byte <= 160 or byte == 173]
    unshifted = piece.translate({256 + place: byte for place, byte in enumerate(shifted)})
    try:
        return unshifted.encode("latin-1").decode()
    except UnicodeError:
        return piece.replace("\u2581", " ")
