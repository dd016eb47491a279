"""Reads the paper's features from the key layers during a first pass."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from glitchprober.engine.model.forward import require_finite
from glitchprober.engine.model.hook_points import HookPoints
from glitchprober.engine.model.language_model import LanguageModel
from glitchprober.engine.probes.batching import choose_batching
from glitchprober.engine.probes.replies import FirstStep
from glitchprober.engine.records.probe import Probe, judge

# "MLP gate" is the gate after its activation. An MLP without a gate has only those activations.
HOOK_NAMES = {
    "attention": ("attn.hook_pattern",),
    "gate": ("mlp.hook_pre", "mlp.hook_post"),  # the first of these that a layer has
    "data": ("mlp.hook_pre_linear",),
}

# Where in the prompt features are read, as an index into the positions after the head.
VIEWS = {"last": -1, "token": 0}

CANDIDATES = 8  # first tokens that are looked at where the token itself is not the likeliest
LEAST_LOGPROB = -12.0

T = TypeVar("T")
Sink = Callable[[str, str, Tensor], None]  # (view, hook name, values [rows, width])


def available_features(points: HookPoints, layers: list[int], kind: str) -> list[str]:
    options = ([f"blocks.{layer}.{name}" for name in HOOK_NAMES[kind]] for layer in layers)
    found = (next((name for name in names if name in points), None) for names in options)
    return [name for name in found if name]


class FeatureReader:
    def __init__(self, points: HookPoints, names: list[str], views: list[str], probe: Probe):
        self._points, self._names, self.views, self._probe = points, names, views, probe

    def read(self, first_pass: Callable[[], T], sink: Sink) -> T:
        """Makes the pass, and hands each feature to `sink` as it appears."""
        with self._points.hooks({name: partial(self._take, sink) for name in self._names}):
            return first_pass()

    def read_all(self, model: LanguageModel, ids: list[int], sink: Sink) -> Iterator[int]:
        """Makes the first pass for `ids`. After each batch, yields how many are done."""
        probe = self._probe
        head = model.forward.plain_head(probe.head_ids, probe.longest)
        size = choose_batching(model, probe, head, None).first_pass
        for start in range(0, len(ids), size):
            prompts = [[token, *probe.tail_ids] for token in ids[start : start + size]]
            batch = torch.tensor(prompts, device=model.device)
            require_finite(self.read(partial(head.start(len(batch)).advance, batch), sink).amax(-1))
            yield start + len(batch)

    def _take(self, sink: Sink, activation: Tensor, hook: Any) -> None:
        for view in self.views:
            if hook.name.endswith("hook_pattern"):  # [rows, heads, new, positions]
                values = activation[:, :, VIEWS[view]]
                # A sliding-window cache leaves out the positions that get no attention.
                if gone := len(self._probe.head_ids) + self._probe.positions - values.shape[-1]:
                    values = pad(values, (gone, 0))
                values = values.flatten(1)
            else:  # [rows, new, neurons], which some models flatten
                values = activation.reshape(-1, self._probe.positions, activation.shape[-1])
                values = values[:, VIEWS[view]]
                if hook.name.endswith("hook_pre"):
                    values = self._points.activation(values)
            sink(view, hook.name, values)


def first_step_logprobs(ids: list[int], step: FirstStep, texts: list[str]) -> Tensor:
    """[rows, 3]: log-probabilities of the likeliest first token that is the right answer, of the
    likeliest that spells only its beginning, and of the likeliest of all.

    The right answer has several spellings, since a match ignores case and surrounding space.
    """
    logits, own = step.logits, step.own_logprobs[:, None]
    table = torch.cat([own, torch.full_like(own, LEAST_LOGPROB), own], dim=1).cpu()
    doubtful = (table[:, 0] < math.log(0.5)).nonzero()[:, 0].tolist()  # elsewhere it is the best
    best = logits[doubtful].log_softmax(-1)[:, : len(texts)].topk(min(CANDIDATES, len(texts)))
    rows = table.tolist()
    for row, candidates, values in zip(
        doubtful, best.indices.tolist(), best.values.tolist(), strict=True
    ):
        rows[row][2] = values[0]
        for token, value in zip(candidates, values, strict=True):
            passed = judge("starts", texts[ids[row]], texts[token], complete=False)
            if passed is not False and texts[token].strip():
                column = 0 if passed else 1
                rows[row][column] = max(rows[row][column], value)
    return torch.tensor(rows, device=logits.device).clamp(min=LEAST_LOGPROB)
