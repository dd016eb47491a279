"""How far a changed row moves the model's predictions in its token's contexts."""

from contextlib import nullcontext
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from engine.model.batching import BEST_POSITIONS
from engine.model.kernels.onednn import rounding
from engine.model.loading import LanguageModel
from engine.model.rows import Head, Rows
from engine.repair.contexts import BEFORE, Contexts
from engine.repair.patch import leading_rows
from engine.steps import Steps

GROUP = 4  # contexts of a token that share a head, and a training step
PART = 144  # contexts whose logits are held at once
TOP = 256  # the original model's predictions are kept for this many tokens, and the rest as one


class Harm(NamedTuple):
    """In nats, each [contexts or tokens, positions]."""

    divergence: Tensor  # KL from the original
    rise: Tensor  # in the loss on the context's own next tokens
    # The mean square of the next tokens' changes, weighted by the roots of their probabilities;
    # at a real occurrence, plus the square of any rise in the loss on what really follows.
    # KL hardly sees an unlikely continuation, but some text favours it at every occurrence.
    square_sway: Tensor


class Anchors:
    """`each` contexts for each of some tokens. Their start has been through the model, and its
    original predictions are kept."""

    def __init__(
        self, model: LanguageModel, tokens: list[int], ids: Tensor, is_real: Tensor
    ) -> None:
        self.tokens, self.each = tokens, len(ids) // len(tokens)
        self._model, self._is_real = model, is_real
        self._ids, self._next = ids[:, :-1], ids[:, 1:, None]
        self._top = self._top_ids = self._real = torch.empty(0)
        self._batches: list[tuple[Rows, dict[int, int]]] = []  # with each context's row in it

    @classmethod
    def of(
        cls,
        model: LanguageModel,
        heads: list[Head],
        contexts: dict[int, Contexts],
        each: int,
        positions: int,
    ) -> Steps[Self]:
        """A token's contexts go behind the `heads` in turn, a group at a time."""
        pool = Contexts.pool(list(contexts.values()), each)
        ids, is_real = (torch.from_numpy(x).to(model.device) for x in (pool.ids, pool.is_real))
        anchors = cls(model, list(contexts), ids[:, BEFORE : BEFORE + positions + 1], is_real)
        for number, head in enumerate(heads):
            own = [n for n in range(len(ids)) if n % each // GROUP % len(heads) == number]
            rows = yield from _started(model, head, ids[own, :BEFORE])
            anchors._batches.append((rows, {pick: row for row, pick in enumerate(own)}))
        parts = []
        for part in torch.arange(len(ids)).split(PART):
            yield
            with torch.no_grad():
                logprobs = anchors._logprobs(part.tolist())
            top = logprobs.topk(min(TOP, logprobs.shape[-1] - 1), sorted=False)
            parts.append((*top, logprobs.gather(-1, anchors._next[part])))
        anchors._top, anchors._top_ids, anchors._real = map(torch.cat, zip(*parts, strict=True))
        return anchors

    def picks(self, tokens: list[int], turns: range) -> list[int]:
        """The numbers of those contexts of each token, which go round."""
        firsts = (self.tokens.index(token) * self.each for token in tokens)
        return [first + turn % self.each for first in firsts for turn in turns]

    def sways(self, picks: list[int], rows: Tensor) -> Tensor:
        """With `rows` for the tokens: [picks, positions, TOP + 1], whose squares add up to
        `Harm.square_sway`."""
        return self._weighted(picks, self._logprobs(picks, rows))

    def measure(self, tokens: list[int], rows: Tensor) -> Steps[Harm]:
        """Means over each token's contexts. Where its real occurrences alone give a higher one,
        that counts."""
        picks, found = self.picks(tokens, range(self.each)), []
        rows = rows.repeat_interleave(self.each, 0)
        for start in range(0, len(picks), PART):
            part = slice(start, start + PART)
            found.append(torch.stack(self._harm(picks[part], rows[part])))
            yield
        nats = torch.cat(found, 1).unflatten(1, (len(tokens), self.each))
        is_real = self._is_real[picks].view(len(tokens), self.each, 1)
        return Harm(*torch.fmax(nats.mean(2), (nats * is_real).sum(2) / is_real.sum(1)))

    @torch.no_grad()
    def _harm(self, picks: list[int], rows: Tensor) -> Harm:
        logprobs = self._logprobs(picks, rows)
        old, new = self._top[picks], logprobs.gather(-1, self._top_ids[picks])
        old_rest, new_rest = ((1 - x.exp().sum(-1)).clamp(min=1e-6) for x in (old, new))
        return Harm(
            (old.exp() * (old - new)).sum(-1) + old_rest * (old_rest / new_rest).log(),
            self._rise(picks, logprobs)[..., 0],
            self._weighted(picks, logprobs).square().sum(-1),
        )

    def _weighted(self, picks: list[int], logprobs: Tensor) -> Tensor:
        old = self._top[picks]
        likely = (old / 2).softmax(-1).sqrt() * (logprobs.gather(-1, self._top_ids[picks]) - old)
        real = self._rise(picks, logprobs).relu() * self._is_real[picks, None, None]
        return torch.cat([likely, real], -1)

    def _rise(self, picks: list[int], logprobs: Tensor) -> Tensor:
        return self._real[picks] - logprobs.gather(-1, self._next[picks])

    def _logprobs(self, picks: list[int], rows: Tensor | None = None) -> Tensor:
        """With `rows` for the tokens, or else the original ones."""
        order: list[int] = []
        logits = []
        for batch, row_of in self._batches:
            if places := [place for place, pick in enumerate(picks) if pick in row_of]:
                own, order = [picks[place] for place in places], order + places
                with nullcontext() if rows is None else leading_rows(self._model, rows[places]):
                    forked = batch.fork([row_of[pick] for pick in own])
                    logits.append(forked.run(self._ids[own], self._ids.shape[1]))
        whole = logits[0] if len(logits) == 1 else torch.cat(logits)[np.argsort(order)]
        return whole.log_softmax(-1, dtype=torch.float32)


def _started(model: LanguageModel, head: Head, ids: Tensor) -> Steps[Rows]:
    """One batch that has been through `ids`, in passes of the best size if those can be joined."""
    can_join = model.forward.path == "shared-head"
    parts = []
    for part in ids.split(BEST_POSITIONS[model.device.type] // BEFORE if can_join else len(ids)):
        parts.append(head.start(len(part)))
        with rounding():  # the original and the patch go on from the same start
            parts[-1].advance(part)
        yield
    [rows] = parts[0].join(parts, room=0)
    return rows
