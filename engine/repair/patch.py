"""A repair as the model meets it. It acts within one forward pass and never touches a weight."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from glitchprober.engine.model.language_model import LanguageModel
from glitchprober.engine.model.rows import Head, Rows
from glitchprober.engine.model.tokens import encode


class Patch:
    """This one changes nothing. Each method overrides the part that it changes."""

    acts_on_all_text = False  # and not only from a patched token onward

    def __init__(
        self, model: LanguageModel, ids: list[int], spellings: dict[int, list[int]] | None = None
    ) -> None:
        self.model, self.ids, self.spellings = model, ids, spellings or {}
        self._ids = torch.tensor(ids, dtype=torch.long, device=model.device)

    def spell(self, ids: list[int]) -> list[int]:
        """What the repaired tokenizer gives in place of `ids`."""
        return ids

    def reply_tokens(self, ids: list[int], usual: int) -> int:
        """A reply's length, with room to spell `ids` out."""
        pieces = sum(len(self.spellings.get(token) or [token]) for token in ids)
        return max(usual, pieces + 2) if pieces > 1 else usual

    def encode(self, texts: list[str]) -> list[list[int]]:
        return encode(self.model.tokenizer, texts)

    def applied(self, onward: Tensor, last: int) -> AbstractContextManager[object]:
        """For one forward pass, whose `last` positions' logits are read. `onward` [rows, new] is
        set from a patched token onward."""
        return nullcontext()

    def onward(self, ids: Tensor, begun: Tensor | bool = False) -> Tensor:
        return (torch.isin(ids, self._ids).cumsum(1) > 0) | begun


@contextmanager
def changed_embeddings(
    model: LanguageModel, change: Callable[[Tensor, Tensor], Tensor]
) -> Iterator[None]:
    """Passes the embedding layer's output through `change(ids, output)`."""

    def hook(_: object, inputs: Any, output: Tensor) -> Tensor:
        return change(inputs[0], output)

    with model.module.get_input_embeddings().register_forward_hook(hook):
        yield


def leading_rows(model: LanguageModel, rows: Tensor) -> AbstractContextManager[None]:
    """Each sequence's first new position gets its row of `rows`."""
    return changed_embeddings(
        model, lambda _, output: torch.cat([rows[:, None].to(output.dtype), output[:, 1:]], 1)
    )


class PatchedHead:
    """A forward path with a patch on, from the first token of the head."""

    def __init__(self, patch: Patch, make: Callable[[list[int]], Head], ids: list[int]) -> None:
        ids = patch.spell(ids)
        onward = patch.onward(torch.tensor([ids], device=patch.model.device))
        with patch.applied(onward, 0):
            self._head = make(ids)
        self._patch, self._begun = patch, onward[:, -1:]

    def start(self, count: int) -> "PatchedRows":
        return PatchedRows(self._patch, self._head.start(count), self._begun.expand(count, 1))

    def cache_bytes(self, positions: int) -> int:
        return self._head.cache_bytes(positions)


def head_for(patch: Patch, ids: list[int]) -> PatchedHead:
    """One that the patch does not reach is run once, for the original and the fixed model."""
    forward = patch.model.forward
    if patch.acts_on_all_text or not set(ids).isdisjoint(patch.ids):
        return PatchedHead(patch, forward.head, ids)
    plain = forward.plain_head(ids, len(ids))
    return PatchedHead(patch, lambda _: plain, ids)


@dataclass
class PatchedRows:
    patch: Patch
    rows: Rows
    begun: Tensor  # [rows, 1]: a patched token has been seen

    @torch.no_grad()
    def advance(self, ids: Tensor) -> Tensor:
        return self.run(ids, 1)[:, -1]

    def run(self, ids: Tensor, last: int) -> Tensor:
        onward = self.patch.onward(ids, self.begun)
        self.begun = onward[:, -1:]
        with self.patch.applied(onward, last):
            return self.rows.run(ids, last)

    def fork(self, order: list[int]) -> "PatchedRows":
        return PatchedRows(self.patch, self.rows.fork(order), self.begun[order])

    def keep(self, order: list[int]) -> None:
        self.rows.keep(order)
        self.begun = self.begun[order]

    @classmethod
    def join(cls, parts: list[Self], room: int) -> list[Self]:
        joined = parts[0].rows.join([part.rows for part in parts], room)
        if len(joined) > 1:
            return parts
        return [cls(parts[0].patch, joined[0], torch.cat([part.begun for part in parts]))]
