"""Reads a number off the logits after each of many short prompts that begin alike."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from glitchprober.engine.model.forward import require_finite
from glitchprober.engine.model.language_model import LanguageModel
from glitchprober.engine.model.rows import Head
from glitchprober.engine.probes.batching import retry_with_less, rows_per_pass
from glitchprober.engine.steps import Steps

CACHED_LOGITS = 1 << 18  # that a CPU normalises without leaving its cache

# (logits [rows, vocabulary], a token for each row) -> [rows]
Measure = Callable[[Tensor, Tensor], Tensor]
# (each row's first token) -> hooks for that one pass
Hooks = Callable[[list[int]], AbstractContextManager[object]]


@dataclass(frozen=True)
class Prompt:
    ids: list[int]  # after the head
    answer: list[int]  # each of these is measured, with those before it given


class Scorer(Protocol):
    def logprobs(self, head_ids: list[int], prompts: list[Prompt]) -> Steps[list[float]]:
        """Of each prompt's answer."""

    def logprobs_after(
        self, head_ids: list[int], ids: list[int], tokens: list[int]
    ) -> Steps[list[float]]:
        """Of each of `tokens`, after the one prompt."""


class Passes:
    def __init__(self, model: LanguageModel, suppressed_ids: list[int], most_rows: int) -> None:
        self._model, self._suppressed_ids, self._most_rows = model, suppressed_ids, most_rows
        self._rows = most_rows  # in the latest pass
        self._after: dict[tuple[int, ...], Tensor] = {}

    def logprobs(self, head_ids: list[int], prompts: list[Prompt]) -> Steps[list[float]]:
        return self.measure(head_ids, prompts, logprobs_of)

    def logprobs_after(
        self, head_ids: list[int], ids: list[int], tokens: list[int]
    ) -> Steps[list[float]]:
        key = (*head_ids, *ids)
        if tokens and key not in self._after:
            [logits] = yield from self.logits(head_ids, [ids])
            self._after[key] = logits.log_softmax(0)
        return self._after[key][tokens].tolist() if tokens else []

    def measure(
        self,
        head_ids: list[int],
        prompts: list[Prompt],
        measure: Measure,
        hooks: Hooks = nullcontext,
    ) -> Steps[list[float]]:
        """For each prompt, the sum over its answer."""
        attempt = partial(self._measure, head_ids, prompts, measure, hooks)
        return (yield from retry_with_less(attempt, self._halve))

    def _measure(
        self, head_ids: list[int], prompts: list[Prompt], measure: Measure, hooks: Hooks
    ) -> Steps[list[float]]:
        by_shape = defaultdict(list)
        for number, prompt in enumerate(prompts):
            by_shape[len(prompt.ids), len(prompt.answer)].append(number)
        sums: dict[int, float] = {}
        for (given, answered), numbers in by_shape.items():
            head = self._model.forward.plain_head(head_ids, len(head_ids) + given + answered)
            fitting = rows_per_pass(self._model, head, len(head_ids), given + answered, answered)
            self._rows = min(fitting, self._most_rows, len(numbers))
            for start in range(0, len(numbers), self._rows):
                batch = numbers[start : start + self._rows]
                with hooks([prompts[number].ids[0] for number in batch]):
                    found = self._pass(head, [prompts[number] for number in batch], measure)
                sums.update(zip(batch, found, strict=True))
                yield
        return [sums[number] for number in range(len(prompts))]

    def _halve(self) -> bool:
        self._most_rows = max(self._rows // 2, 1)
        can_shrink, self._rows = self._rows > 1, self._most_rows
        return can_shrink

    def logits(self, head_ids: list[int], prompts: list[list[int]]) -> Steps[Tensor]:
        """[prompts, vocabulary] on the CPU, in no order. For a few prompts only."""
        seen = []

        def keep(logits: Tensor, tokens: Tensor) -> Tensor:
            seen.append(logits.float().cpu())
            return tokens

        yield from self.measure(head_ids, [Prompt(ids, ids[-1:]) for ids in prompts], keep)
        return torch.cat(seen)

    @torch.inference_mode()
    def _pass(self, head: Head, prompts: list[Prompt], measure: Measure) -> list[float]:
        device = self._model.device
        ids = torch.tensor([prompt.ids + prompt.answer[:-1] for prompt in prompts], device=device)
        answers = torch.tensor([prompt.answer for prompt in prompts], device=device)
        logits = head.start(len(ids)).run(ids, answers.shape[1]).flatten(0, 1)
        require_finite(logits.amax(-1))
        logits[:, self._suppressed_ids] = -torch.inf
        return measure(logits, answers.flatten()).view(answers.shape).sum(1).tolist()


def logprobs_of(logits: Tensor, tokens: Tensor) -> Tensor:
    size = len(logits) if logits.is_cuda else CACHED_LOGITS // logits.shape[1] + 1
    parts = zip(logits.split(size), tokens[:, None].split(size), strict=True)
    return torch.cat([part.log_softmax(-1).gather(1, token)[:, 0] for part, token in parts]).float()
