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
        whole = sum(state.nbytes for state in _tensors(self._first.cache))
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
        # A recurrent layer overwrites its state, which the backward pass needs as it was.
        states = {state.untyped_storage().data_ptr() for state in _tensors(self.cache)}

        def save(tensor: Tensor) -> Tensor:
            is_state = tensor.untyped_storage().data_ptr() in states
            return tensor.detach().clone() if is_state else tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(save, lambda tensor: tensor):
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


def _tensors(cache: Cache | None) -> list[Tensor]:
    fields = [field for layer in getattr(cache, "layers", []) for field in vars(layer).values()]
    states = (s for f in fields for s in (f.values() if isinstance(f, dict) else [f]))
    return [state for state in states if isinstance(state, Tensor)]
