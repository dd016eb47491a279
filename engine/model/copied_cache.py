"""The forward path for any architecture: each row gets its own copy of the head's cache."""

import copy
from typing import Any, Self

import torch
from torch import Tensor
from transformers import Cache, PreTrainedModel


class CopiedHead:
    def __init__(self, model: PreTrainedModel, ids: list[int]) -> None:
        self.length = len(ids)
        self._first = CopiedRows(model, None)
        self._first.advance(torch.tensor([ids], device=model.device))

    def start(self, count: int) -> "CopiedRows":
        return self._first.fork([0] * count)

    def cache_bytes(self, positions: int) -> int:
        layers = getattr(self._first.cache, "layers", [])
        whole = sum(_tensor_bytes(vars(layer)) for layer in layers)
        # Twice, since growing or reordering a cache copies it.
        return 2 * whole * (self.length + positions) // self.length


class CopiedRows:
    def __init__(self, model: PreTrainedModel, cache: Cache | None) -> None:
        self.model = model
        self.cache = cache

    @torch.no_grad()
    def advance(self, ids: Tensor) -> Tensor:
        return self.run(ids, 1)[:, -1]

    def run(self, ids: Tensor, last: int) -> Tensor:
        output = self.model(
            input_ids=ids, past_key_values=self.cache, use_cache=True, logits_to_keep=last
        )
        self.cache = output.past_key_values
        logits: Tensor = output.logits
        return logits[:, -last:]

    def fork(self, order: list[int]) -> "CopiedRows":
        rows = CopiedRows(self.model, copy.deepcopy(self.cache))
        rows.keep(order)
        return rows

    def keep(self, order: list[int]) -> None:
        assert self.cache is not None
        index: Any = torch.tensor(order, device=self.model.device)
        self.cache.reorder_cache(index)

    @classmethod
    def join(cls, parts: list[Self], room: int) -> list[Self]:
        return parts


def _tensor_bytes(state: object) -> int:
    if isinstance(state, dict):
        return sum(map(_tensor_bytes, state.values()))
    return state.nbytes if isinstance(state, Tensor) else 0
