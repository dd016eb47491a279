"""Judges replies as they grow, so that none is generated further than its verdict needs."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from torch import Tensor
from transformers import PreTrainedTokenizerBase

from glitchprober.engine.model.tokens import decode
from glitchprober.engine.records.probe import Probe, judge
from glitchprober.engine.steps import Steps


class FirstStep(NamedTuple):
    logits: Tensor  # [rows, vocabulary]
    own_logprobs: Tensor  # [rows]: of the token under test


# Called with a batch's ids and a function that makes its first pass.
# It must call that function once. It returns which of the rows to test.
Screen = Callable[[list[int], Callable[[], FirstStep]], list[bool]]
Choice = tuple[int, float]  # a token, and its lead


@dataclass(frozen=True)
class Outcome:
    passed: bool
    reply: str  # as far as it was generated
    lead: float  # the least by which one of its tokens beat the runner-up, in nats
    probability: float  # of the token's own id, as the reply's first
    by_own_id: bool  # the reply holds that id, and not just the same text


@dataclass
class Reply:
    token: int
    probability: float
    ids: list[int] = field(default_factory=list)
    lead: float = math.inf


def every_row(ids: list[int], first_pass: Callable[[], FirstStep]) -> list[bool]:
    first_pass()
    return [True] * len(ids)


class Tester(Protocol):
    probe: Probe

    def test(
        self, ids: list[int], new_screen: Callable[[], Screen] = lambda: every_row
    ) -> Steps[dict[int, Outcome]]:
        """The outcome for each of `ids` that the screen lets through."""


@dataclass(frozen=True)
class Judge:
    probe: Probe
    tokenizer: PreTrainedTokenizerBase
    texts: list[str]

    def settle(
        self, replies: list[Reply], chosen: list[Choice], outcomes: dict[int, Outcome]
    ) -> list[int]:
        """Adds a token to each reply, records the certain outcomes, and returns the open rows."""
        probe = self.probe
        ended = [token in probe.eos_ids for token, _ in chosen]
        for reply, (token, lead), stop in zip(replies, chosen, ended, strict=True):
            reply.lead = min(reply.lead, lead)
            if not stop:
                reply.ids.append(token)
        texts = decode(self.tokenizer, [reply.ids for reply in replies])
        still_open = []
        for row, (reply, text) in enumerate(zip(replies, texts, strict=True)):
            complete = ended[row] or len(reply.ids) == probe.max_new_tokens
            passed = judge(probe.match, self.texts[reply.token], text, complete)
            if reply.ids == [reply.token] and probe.asks_for_the_token:
                passed, text = True, self.texts[reply.token]
            if passed is None:
                still_open.append(row)
            else:
                own = reply.probability, reply.token in reply.ids
                outcomes[reply.token] = Outcome(passed, text, reply.lead, *own)
        return still_open
