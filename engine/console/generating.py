"""Greedy replies of a model with a patch on, a token at a time."""

from collections.abc import Iterator

import torch

from glitchprober.engine.model.forward import require_finite
from glitchprober.engine.model.tokens import decode
from glitchprober.engine.records.console import Side
from glitchprober.engine.repair.patch import Patch, head_for


def generate(
    patch: Patch, head_ids: list[int], ids: list[int], length: int, stop_ids: list[int]
) -> Iterator[Side]:
    """The reply so far, after each of its tokens."""
    model = patch.model
    step, reply = patch.spell(ids), []
    length = min(length, model.context_length - len(head_ids) - len(step))
    rows = head_for(patch, head_ids).start(1)
    for _ in range(length):
        best, token = rows.advance(torch.tensor([step], device=model.device))[0].max(0)
        require_finite(best)
        step = [int(token)]
        if step[0] in stop_ids:
            return
        reply += step
        yield Side(reply=decode(model.tokenizer, [reply])[0], is_cut=len(reply) == length)
