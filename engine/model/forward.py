"""Picks the fastest forward path that gives the stock model's answers."""

import sys
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Literal

import torch
from torch import Tensor
from transformers import PreTrainedModel

from glitchprober.engine.errors import InputError, JobError, first_line
from glitchprober.engine.model.copied_cache import CopiedHead
from glitchprober.engine.model.kernels import FastKernels
from glitchprober.engine.model.kernels.fused import triton_for
from glitchprober.engine.model.rows import Head
from glitchprober.engine.model.shared_head import SharedHead

PathName = Literal["shared-head", "copied-cache"]
PATHS: dict[PathName, Callable[[PreTrainedModel, list[int]], Head]] = {
    "shared-head": SharedHead,
    "copied-cache": CopiedHead,
}
CHECK_ROWS = 2
CUDA_CHECK_LENGTH = 256
KEPT_HEADS = 64


class Forward:
    """Makes heads on a path that has been checked at the longest length asked for so far."""

    def __init__(self, model: PreTrainedModel, stock_kernels: bool) -> None:
        self._model, self._checked_length = model, 0
        self.kernels = FastKernels(model)
        self.path: PathName = "copied-cache"
        self._plain_head = lru_cache(KEPT_HEADS)(self._run_head)
        self._notes: list[str] = []
        self._listener: Callable[[str], None] = lambda _: None
        # The shared head has attention kernels of its own.
        self._paths: list[PathName] = ["copied-cache"] if stock_kernels else list(PATHS)
        if not stock_kernels:
            self.kernels.turn_on()
            weight = next(model.parameters())
            if weight.is_cuda and not triton_for(weight):
                self._note("Slower kernels run, since Triton cannot start. It needs a C compiler.")

    def tell(self, listener: Callable[[str], None]) -> None:
        """Of each kernel that is given up, so far and from now on."""
        self._listener = listener
        for note in self._notes:
            listener(note)

    def check(self, head_ids: list[int], longest: int) -> None:
        if longest <= self._checked_length:
            return
        if self._model.device.type == "cuda":  # where a longer check costs less than another
            longest = max(longest, min(CUDA_CHECK_LENGTH, context_length(self._model)))
        # Tokens of the head stand in for the token and the reply: they are surely runnable.
        filler = torch.tensor(head_ids, device=self._model.device)
        length = max(2, longest - len(head_ids))
        rest = filler[torch.arange(CHECK_ROWS * length) % len(filler)].view(CHECK_ROWS, length)
        self.path = self.choose_path(head_ids, rest)
        self._checked_length = longest

    def head(self, ids: list[int]) -> Head:
        """Run now, under any hooks that are on."""
        return self._run_head(self.path, ids)

    def plain_head(self, ids: list[int], longest: int) -> Head:
        """For the unpatched model, checked up to `longest` positions. It is run only once."""
        self.check(ids, longest)
        return self._plain_head(self.path, tuple(ids))

    def forget_heads(self) -> None:
        self._plain_head.cache_clear()

    def _run_head(self, path: PathName, ids: Iterable[int]) -> Head:
        return PATHS[path](self._model, list(ids))

    @torch.no_grad()
    def choose_path(self, head_ids: list[int], rest: Tensor) -> PathName:
        """Compares each path with the stock model's pass over `head_ids` and `rest` [rows, length].

        These should be as long as anything the scan will run, so that a sliding window shows.
        The last row is compared: the others are there to be mixed up with it.
        """
        whole = torch.cat([rest.new_tensor([head_ids]), rest[-1:]], dim=1)
        with self.kernels.turned_off():
            expected = self._model(input_ids=whole, use_cache=False, logits_to_keep=1).logits[:, -1]
        require_finite(expected.amax(-1))
        while True:
            faults: list[str] = []
            for name in self._paths:
                fault = self._fault(name, head_ids, rest, expected)
                if fault is None:
                    if faults:
                        self._note(f"The slower {name} path runs: on the other, {faults[0]}.")
                    return name
                faults.append(fault)
            if not self.kernels.is_on:
                raise InputError(
                    f"This {self._model.config.model_type} model cannot be run from a cache of "
                    f"keys and values ({faults[-1]}). Try --dtype float32, or another model."
                )
            self.kernels.turn_off()
            self.forget_heads()
            self._note(f"The fast kernels are given up: with them, {faults[-1]}.")

    def _fault(
        self, path: PathName, head_ids: list[int], rest: Tensor, expected: Tensor
    ) -> str | None:
        try:
            logits = _decode(self._plain_head(path, tuple(head_ids)), rest)
            error = _relative_error(logits[-1:], expected)
        except torch.OutOfMemoryError:
            raise
        except Exception as failure:  # an architecture can reject a path in any way
            return f"the model fails ({first_line(failure)})"
        if error < _rounding_error(expected.float(), self._model.dtype):
            return None
        return f"the logits differ from the stock model's by {error:.1%}"

    def _note(self, message: str) -> None:
        self._notes.append(message)
        self._listener(message)


def context_length(model: PreTrainedModel) -> int:
    return getattr(model.config.get_text_config(), "max_position_embeddings", None) or sys.maxsize


def require_finite(values: Tensor) -> None:
    if not values.isfinite().all():
        raise JobError(
            "The model produced NaN or infinite values, and no verdict was taken from them. "
            "If it runs in float16, scan with --dtype bfloat16 or --dtype float32."
        )


def _decode(head: Head, rest: Tensor) -> Tensor:
    """Logits after `rest`, reached as a scan reaches them: a first pass, a join, a step."""
    if isinstance(head, SharedHead):
        depth = head.model.config.get_text_config().num_hidden_layers
        if len(head.layers) < depth:
            raise ValueError("some layers mix positions without attention")
    rows = head.start(len(rest))
    rows.advance(rest[:, :-1])
    [rows] = rows.join([rows], room=1)
    return rows.advance(rest[:, -1:])


def _rounding_error(logits: Tensor, dtype: torch.dtype) -> float:
    """The relative error that rounding alone reaches: a few units in the dtype's last place.
    Logits far from 0, as gpt2's are, lose more of their differences to it."""
    offset = float((logits.mean(-1) / logits.std(-1)).nan_to_num().abs().max())
    return max(2e-3, (16 + offset / 2) * torch.finfo(dtype).eps)


def _relative_error(actual: Tensor, expected: Tensor) -> float:
    """Ignores a shift of all logits, which changes no reply."""
    actual, expected = (x.float() - x.float().mean(-1, keepdim=True) for x in (actual, expected))
    return float((actual - expected).norm() / expected.norm().clamp(min=1e-12))
