"""Asks the model to repeat tokens, generating no more of a reply than its verdict needs."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from glitchprober.engine.model.forward import require_finite
from glitchprober.engine.model.language_model import LanguageModel
from glitchprober.engine.model.rows import Head, Rows
from glitchprober.engine.probes.batching import choose_batching, retry_with_less
from glitchprober.engine.probes.passes import logprobs_of
from glitchprober.engine.probes.replies import (
    Choice,
    FirstStep,
    Judge,
    Outcome,
    Reply,
    Screen,
    every_row,
)
from glitchprober.engine.records.probe import Probe
from glitchprober.engine.steps import Steps


class Decoder:
    """Greedy decoding for one probe."""

    def __init__(
        self,
        model: LanguageModel,
        texts: list[str],
        probe: Probe,
        head: Head,
        batch_size: int | None = None,
        note: Callable[[str], None] = lambda _: None,
    ) -> None:
        self._note, self._judge = note, Judge(probe, model.tokenizer, texts)
        self.model, self.texts, self.probe, self.head = model, texts, probe, head
        self.spell: Callable[[list[int]], list[int]] = list  # a repair may respell prompts
        self.batching = choose_batching(model, probe, self.head, batch_size)

    def test(
        self, ids: list[int], new_screen: Callable[[], Screen] = lambda: every_row
    ) -> Steps[dict[int, Outcome]]:
        """The outcome for each of `ids` that the screen lets through.

        When memory runs out, it starts over with half the batch and a new screen.
        """
        return (yield from retry_with_less(lambda: self._attempt(ids, new_screen()), self._halve))

    def _halve(self) -> bool:
        if self.batching == self.batching.halved():
            return False
        self.batching = self.batching.halved()
        self._note(f"Out of memory: going on with {self.batching.first_pass} tokens a batch.")
        return True

    def _attempt(self, ids: list[int], screen: Screen) -> Steps[dict[int, Outcome]]:
        outcomes: dict[int, Outcome] = {}
        parts: list[Rows] = []
        waiting: list[list[Reply]] = []
        size = self.batching.first_pass
        for start in range(0, len(ids), size):
            rows, replies = self._first_step(ids[start : start + size], screen, outcomes)
            if replies:
                parts.append(rows)
                waiting.append(replies)
            yield
            count = sum(map(len, waiting))
            if count and (
                start + size >= len(ids) or count + len(replies) > self.batching.open_rows
            ):
                yield from self._finish(parts, waiting, outcomes)
                parts, waiting = [], []
        return outcomes

    @torch.inference_mode()
    def _first_step(
        self, ids: list[int], screen: Screen, outcomes: dict[int, Outcome]
    ) -> tuple[Rows, list[Reply]]:
        rows = self.head.start(len(ids))
        prompts = self._tensor([self.spell([token, *self.probe.tail_ids]) for token in ids])
        chosen: list[Choice] = []
        probabilities: list[float] = []

        def first_pass() -> FirstStep:
            logits = self._advance(rows, prompts)
            chosen.extend(_greedy(logits))
            own_logprobs = logprobs_of(logits, self._tensor([ids])[0])
            probabilities.extend(own_logprobs.exp().tolist())
            return FirstStep(logits, own_logprobs)

        wanted = screen(ids, first_pass)
        doubtful, is_repetition = [], self.probe.asks_for_the_token
        for row, token in enumerate(ids):
            if not wanted[row]:
                continue
            if chosen[row][0] == token and token not in self.probe.eos_ids and is_repetition:
                lead, probability = chosen[row][1], probabilities[row]
                outcomes[token] = Outcome(True, self.texts[token], lead, probability, True)
            else:
                doubtful.append(row)
        replies = [Reply(ids[row], probabilities[row]) for row in doubtful]
        still_open = self._judge.settle(replies, [chosen[row] for row in doubtful], outcomes)
        if still_open:
            rows.keep([doubtful[place] for place in still_open])
        return rows, [replies[place] for place in still_open]

    def _finish(
        self, parts: list[Rows], waiting: list[list[Reply]], outcomes: dict[int, Outcome]
    ) -> Steps[None]:
        with torch.inference_mode():
            batches = parts[0].join(parts, room=self.probe.max_new_tokens - 1)
        if len(batches) < len(waiting):
            waiting = [[reply for replies in waiting for reply in replies]]
        for rows, replies in zip(batches, waiting, strict=True):
            while replies:
                replies = self._next_step(rows, replies, outcomes)
                yield

    @torch.inference_mode()
    def _next_step(
        self, rows: Rows, replies: list[Reply], outcomes: dict[int, Outcome]
    ) -> list[Reply]:
        logits = self._advance(rows, self._tensor([reply.ids[-1:] for reply in replies]))
        order = _fewest_moves(self._judge.settle(replies, _greedy(logits), outcomes))
        if 0 < len(order) < len(replies):
            rows.keep(order)
        return [replies[row] for row in order]

    def _advance(self, rows: Rows, ids: Tensor) -> Tensor:
        logits = rows.advance(ids)
        if self.probe.suppressed_ids:
            logits[:, self.probe.suppressed_ids] = -math.inf
        return logits

    def _tensor(self, ids: list[list[int]]) -> Tensor:
        return torch.tensor(ids, device=self.model.device)


def _greedy(logits: Tensor) -> list[Choice]:
    best, tokens = logits.max(-1, keepdim=True)
    leads = best.float() - logits.scatter_(1, tokens, -math.inf).amax(-1, keepdim=True)
    logits.scatter_(1, tokens, best)  # as they were: a copy would cost as much as the search
    require_finite(best)
    return list(zip(tokens[:, 0].tolist(), leads[:, 0].tolist(), strict=True))


def _fewest_moves(kept: list[int]) -> list[int]:
    """`kept`, ordered so that only rows beyond the new end move, into the gaps."""
    staying = {row for row in kept if row < len(kept)}
    movers = iter(kept[len(staying) :])
    return [place if place in staying else next(movers) for place in range(len(kept))]
