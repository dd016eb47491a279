"""Has the model go on from given tokens, and keeps what it predicted at each position."""

from dataclasses import dataclass, fields
from typing import Self

import torch
from torch import Tensor

from glitchprober.engine.model.forward import require_finite
from glitchprober.engine.model.rows import Rows
from glitchprober.engine.repair.embedding.output_layer import OutputLayer
from glitchprober.engine.steps import Steps

LIKELIEST = 32  # tokens that are kept of a prediction, and sampled from


@dataclass(frozen=True)
class Predictions:
    """Each is [rows, positions, ...]."""

    hidden: Tensor
    log_totals: Tensor
    likeliest: Tensor  # ids
    next_ids: Tensor  # what the text went on with

    def __getitem__(self, index: Tensor | slice) -> Self:
        return type(self)(*(getattr(self, field.name)[index] for field in fields(self)))

    @classmethod
    def join(cls, parts: list[Self]) -> Self:
        """One after another in the text."""
        return cls(
            *(torch.cat([getattr(p, field.name) for p in parts], 1) for field in fields(cls))
        )


def write(
    layer: OutputLayer,
    rows: Rows,
    prompts: list[list[int]],
    forced: list[list[int]],
    length: int,
    random: torch.Generator,
) -> Steps[Predictions]:
    """Each row reads its prompt and then goes on, with its `forced` tokens while they last. The
    longest prompts come first, so that the rows that are done can be dropped from the end."""
    device, count = layer.model.device, len(prompts)
    starts = torch.tensor([len(prompt) - 1 for prompt in prompts])
    room = len(prompts[0]) + length
    given = ([*prompt, *more][:room] for prompt, more in zip(prompts, forced, strict=True))
    text = torch.tensor([ids + [-1] * (room - len(ids)) for ids in given], device=device)
    draws = torch.rand(room, count, LIKELIEST, generator=random).to(device)
    noise = -(-draws.log()).log()  # the largest logit after adding this is a sample
    found = Predictions(
        torch.empty(count, length, len(layer.spread), device=device),
        torch.empty(count, length, device=device),
        text.new_empty(count, length, LIKELIEST),
        text.new_empty(count, length),
    )
    read, active = 0, count
    for place in range(len(prompts[-1]) - 1, room - 1):
        unfinished = int((place < starts + length).sum())
        if unfinished < active:
            active = unfinished
            rows.keep(list(range(active)))
        with torch.no_grad():
            hidden = layer.hidden(rows, text[:active, read : place + 1], 1)[:, 0]
        read = place + 1
        for part in (starts[:active] <= place).nonzero()[:, 0].split(layer.states_per_pass):
            logits = layer.logits(hidden[part])
            best, likeliest = logits.topk(LIKELIEST)
            require_finite(best[:, 0])
            sampled = likeliest.gather(1, (best + noise[place, part]).argmax(1, keepdim=True))
            text[part, read] = torch.where(text[part, read] < 0, sampled[:, 0], text[part, read])
            position = part, place - starts[part]
            found.hidden[position], found.log_totals[position] = hidden[part], logits.logsumexp(1)
            found.likeliest[position], found.next_ids[position] = likeliest, text[part, read]
        yield
    return found
