"""What decoding needs from a forward path."""

from typing import Protocol, Self

from torch import Tensor


class Rows(Protocol):
    """Sequences of one length that began with the same head."""

    def advance(self, ids: Tensor) -> Tensor:
        """Appends ids [rows, new], and returns the last position's logits [rows, vocabulary]."""

    def run(self, ids: Tensor, last: int) -> Tensor:
        """As `advance`, with gradients, for the last few positions: [rows, last, vocabulary]."""

    def fork(self, order: list[int]) -> "Rows":
        """A copy of the listed rows, to go on from."""

    def keep(self, order: list[int]) -> None:
        """Keeps the listed rows, in that order."""

    @classmethod
    def join(cls, parts: list[Self], room: int) -> list[Self]:
        """The same rows in the same order, in as few batches as possible, each with room for
        that many more positions. `parts` are used up."""


class Head(Protocol):
    """The start of a prompt, run through the model once."""

    def start(self, count: int) -> Rows:
        """That many rows, each holding the head alone."""

    def cache_bytes(self, positions: int) -> int:
        """Memory that one row holds with that many positions after the head."""
