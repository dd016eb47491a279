"""Puts a probe's prompts to a server."""

import math
from collections.abc import Callable

import torch

from glitchprober.engine.backends.server.apis import Completion, Top
from glitchprober.engine.backends.server.server import Server
from glitchprober.engine.probes.replies import (
    Choice,
    FirstStep,
    Judge,
    Outcome,
    Reply,
    Screen,
    every_row,
)
from glitchprober.engine.steps import Steps

EARLY_LENGTHS = (1, 3)  # most verdicts are certain after so many tokens
NO_LOGITS = FirstStep(torch.empty(0, 0), torch.empty(0))


class ServerDecoder:
    def __init__(self, server: Server, judge: Judge) -> None:
        self._server, self._judge, self.probe = server, judge, judge.probe

    def test(
        self, ids: list[int], new_screen: Callable[[], Screen] = lambda: every_row
    ) -> Steps[dict[int, Outcome]]:
        """The screen only counts the tokens, since it has no features to go by."""
        probe, screen = self.probe, new_screen()
        early = EARLY_LENGTHS if probe.can_fail_early else EARLY_LENGTHS[:1]
        lengths = [length for length in early if length < probe.max_new_tokens]
        outcomes: dict[int, Outcome] = {}
        probabilities: dict[int, float] = {}

        def count(batch: slice) -> None:
            if not probabilities:
                screen(ids[batch], lambda: NO_LOGITS)

        waiting = ids
        for length in [*lengths, probe.max_new_tokens]:
            completions = yield from self._server.complete(
                self._prompts(waiting), length, probe.suppressed_ids, on_done=count
            )
            probabilities = probabilities or (yield from self._own_probabilities(ids, completions))
            for token, completion in zip(waiting, completions, strict=True):
                reply = Reply(token, probabilities[token])
                for choice in self._choices(completion, length):
                    if not self._judge.settle([reply], [choice], outcomes):
                        break
            waiting = [token for token in waiting if token not in outcomes]
        return outcomes

    def _prompts(self, ids: list[int]) -> list[list[int]]:
        return [[*self.probe.head_ids, token, *self.probe.tail_ids] for token in ids]

    def _own_probabilities(
        self, ids: list[int], completions: list[Completion]
    ) -> Steps[dict[int, float]]:
        pairs = zip(ids, completions, strict=True)
        logprobs = {t: one.tops[0][t] for t, one in pairs if one.tops and t in one.tops[0]}
        rest = [token for token in ids if token not in logprobs]
        asked = self._server.logprobs(self._prompts(rest), rest, self.probe.suppressed_ids)
        logprobs.update(zip(rest, (yield from asked), strict=True))
        return {token: math.exp(logprob) for token, logprob in logprobs.items()}

    def _choices(self, completion: Completion, length: int) -> list[Choice]:
        """The server may stop on a token that the probe would not have."""
        choices = list(zip(completion.ids, map(_lead, completion.tops), strict=False))
        if completion.has_stopped or len(choices) < length:
            lead = choices.pop()[1] if completion.has_stopped and choices else math.inf
            choices.append((self.probe.eos_ids[0], lead))
        return choices


def _lead(top: Top) -> float:
    ordered = sorted(top.values(), reverse=True)
    return ordered[0] - ordered[1] if len(ordered) > 1 else math.inf
