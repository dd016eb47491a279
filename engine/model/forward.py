"""Picks the fastest forward path that gives the stock model's answers."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor
from transformers import PreTrainedModel

from engine.errors import InputError, JobError, first_line
from engine.model.copied_cache import CopiedHead
from engine.model.rows import Head
from engine.model.shared_head import SharedHead

PathName = Literal["shared-head", "copied-cache"]
PATHS: dict[PathName, Callable[[PreTrainedModel, list[int]], Head]] = {
    "shared-head": SharedHead,
    "copied-cache": CopiedHead,
}
CHECK_ROWS = 2
CUDA_CHECK_LENGTH = 256


class Forward:
    """Makes heads on a path that has been checked at the longest length asked for so far."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model, self._checked_length = model, 0
        self.path: PathName = "copied-cache"

    def check(self, head_ids: list[int], longest: int) -> None:
        if longest > self._checked_length:
            limit = getattr(self._model.config.get_text_config(), "max_position_embeddings", None)
            if self._model.device.type == "cuda":  # where a longer check costs less than another
                longest = max(longest, min(CUDA_CHECK_LENGTH, limit or CUDA_CHECK_LENGTH))
            # Tokens of the head stand in for the token and the reply: they are surely runnable.
            filler = torch.tensor(head_ids, device=self._model.device)
            length = max(2, longest - len(head_ids))
            rest = filler[torch.arange(CHECK_ROWS * length) % len(filler)].view(CHECK_ROWS, length)
            self.path = choose_path(self._model, head_ids, rest)
            self._checked_length = longest

    def head(self, ids: list[int]) -> Head:
        return PATHS[self.path](self._model, ids)


@torch.no_grad()
def choose_path(model: PreTrainedModel, head_ids: list[int], rest: Tensor) -> PathName:
    """Compares each path with one plain forward pass over `head_ids` and `rest` [rows, length].

    These should be as long as anything the scan will run, so that a sliding window shows.
    """
    head = torch.tensor(head_ids, device=model.device).expand(len(rest), -1)
    whole = torch.cat([head, rest], dim=1)
    expected = model(input_ids=whole, use_cache=False, logits_to_keep=1).logits[:, -1]
    require_finite(expected.amax(-1))
    for name, make_head in PATHS.items():
        try:
            error = _relative_error(_decode(make_head(model, head_ids), rest), expected)
        except torch.OutOfMemoryError:
            raise
        except Exception as failure:  # an architecture can reject a path in any way
            cause = first_line(failure)
            continue
        # Rounding alone reaches a few units in the last place of the dtype.
        if error < max(2e-3, 16 * torch.finfo(model.dtype).eps):
            return name
        cause = f"its logits differ by {error:.1%} when it is run step by step"
    raise InputError(
        f"This {model.config.model_type} model cannot be run from a cache of keys and values "
        f"({cause}). Try --dtype float32, or another model."
    )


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


def _relative_error(actual: Tensor, expected: Tensor) -> float:
    """Ignores a shift of all logits, which changes no reply."""
    actual, expected = (x.float() - x.float().mean(-1, keepdim=True) for x in (actual, expected))
    return float((actual - expected).norm() / expected.norm().clamp(min=1e-12))
