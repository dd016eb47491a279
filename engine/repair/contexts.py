"""Contexts in which a token occurs, and how far a repair moves the model's predictions there."""

from dataclasses import dataclass
from itertools import chain
from typing import Self

import numpy as np
import torch
from torch import Tensor

from engine.model.batching import BEST_POSITIONS
from engine.model.loading import LanguageModel
from engine.model.rows import Head, Rows
from engine.model.tokens import encode
from engine.repair.patch import leading_rows
from engine.runs.folder import Arrays
from engine.steps import Steps
from engine.vocabulary import Flags, Ids

BEFORE, AFTER = 10, 3  # tokens of a context on each side
PART = 128  # contexts whose logits are held at once
TOP = 256  # the original model's predictions are kept for this many tokens, and the rest as one
LIKELIEST = 10


class Stream:
    """Tokenized text in which a token's occurrences can be looked up."""

    def __init__(self, ids: Ids) -> None:
        self.ids = ids
        self._order = np.argsort(ids, kind="stable")
        self._sorted = ids[self._order]

    @classmethod
    def of(cls, model: LanguageModel, texts: list[str]) -> "Stream":
        return cls(np.fromiter(chain.from_iterable(encode(model.tokenizer, texts)), np.int64))

    def places(self, token: int) -> Ids:
        start, end = np.searchsorted(self._sorted, [token, token + 1])
        return self._order[start:end]

    def around(self, places: Ids, before: int, after: int) -> Ids:
        """[places, before + 1 + after]. The text counts as a ring, so its ends have contexts."""
        return self.ids.take(places[:, None] + np.arange(-before, after + 1), mode="wrap")


@dataclass(frozen=True)
class Contexts:
    ids: Ids  # [contexts, BEFORE + 1 + AFTER]
    is_real: Flags  # the token was there, so what follows it is what really follows

    def __len__(self) -> int:
        return len(self.ids)

    def part(self, for_check: bool) -> "Contexts":
        """The quarter to check, or the rest to train on. Both get real occurrences, if there
        are two."""
        ranks = np.where(self.is_real, self.is_real.cumsum(), (~self.is_real).cumsum())
        # Not every fourth, since the texts take turns and one of them would get all the checks.
        chosen = np.isin(ranks % 12, (1, 6, 11)) == for_check
        return Contexts(self.ids[chosen], self.is_real[chosen])

    @staticmethod
    def pool(parts: list["Contexts"], each: int) -> "Contexts":
        """That many of each part, repeated where it has fewer."""
        return Contexts(
            np.concatenate([np.resize(part.ids, (each, part.ids.shape[1])) for part in parts]),
            np.concatenate([np.resize(part.is_real, each) for part in parts]),
        )


@dataclass(frozen=True)
class Library:
    real: list[Stream]  # the user's files first
    written: Arrays | None  # by the model; not needed for tokens that look untrained

    def share(self, token: int) -> float:
        """Of all tokens, in the kind of text where this one is most frequent."""
        # A short file of the user's would make any token in it look frequent.
        shares = [len(text.places(token)) / max(len(text.ids), 20_000) for text in self.real]
        return max([*shares, float(self.written["share"][token]) if self.written else 0])

    def contexts(self, token: int, count: int, invent: bool) -> Contexts:
        """At most that many. Real occurrences from each text in turn; with `invent`, also
        the places in the model's writing where the token is likeliest."""
        random, sources = np.random.default_rng(token), []
        for text in self.real:
            sources.append(
                text.around(random.permutation(text.places(token))[:count], BEFORE, AFTER)
            )
        if invent and self.written:
            places = self.written["places"][token].astype(np.int64)
            sources.append(self.written["ids"][places[:, None] + np.arange(-BEFORE, AFTER + 1)])
        ranks = np.concatenate([np.arange(len(source)) for source in sources])
        order = np.argsort(ranks, kind="stable")[:count]
        found: Ids = np.concatenate(sources)[order]
        found[:, BEFORE] = token
        return Contexts(found, order < sum(map(len, sources[: len(self.real)])))


class Anchors:
    """Contexts whose start has been through the model, with its original predictions."""

    def __init__(self, model: LanguageModel, rows: Rows, ids: Tensor, is_real: Tensor) -> None:
        self.is_real = is_real
        self._model, self._rows = model, rows
        self._ids, self._next = ids[:, :-1], ids[:, 1:, None]
        self._top = self._top_ids = self._real = torch.empty(0)

    @classmethod
    def of(
        cls, model: LanguageModel, head: Head, contexts: Contexts, positions: int
    ) -> Steps[Self]:
        ids = torch.from_numpy(contexts.ids).to(model.device)
        is_real = torch.from_numpy(contexts.is_real).to(model.device)
        rows = yield from _started(model, head, ids[:, :BEFORE])
        anchors, parts = cls(model, rows, ids[:, BEFORE : BEFORE + positions + 1], is_real), []
        for part in torch.arange(len(ids)).split(PART):
            yield
            with torch.no_grad():
                logprobs = anchors._logprobs(part.tolist())
            top = logprobs.topk(min(TOP, logprobs.shape[-1] - 1), sorted=False)
            parts.append((*top, logprobs.gather(-1, anchors._next[part])))
        anchors._top, anchors._top_ids, anchors._real = map(torch.cat, zip(*parts, strict=True))
        return anchors

    def harm(self, picks: list[int], rows: Tensor) -> tuple[Tensor, Tensor]:
        """With `rows` for the tokens, in nats, each [picks, positions]: the KL from the original,
        and the rise in loss on the context's own next tokens."""
        with leading_rows(self._model, rows):
            logprobs = self._logprobs(picks)
        old, new = self._top[picks], logprobs.gather(-1, self._top_ids[picks])
        old_rest, new_rest = ((1 - x.exp().sum(-1)).clamp(min=1e-6) for x in (old, new))
        divergence = (old.exp() * (old - new)).sum(-1) + old_rest * (old_rest / new_rest).log()
        return divergence, (self._real[picks] - logprobs.gather(-1, self._next[picks]))[..., 0]

    def measure(
        self, tokens: list[int], each: int, rows: Tensor, by_divergence: bool
    ) -> Steps[Tensor]:
        """[tokens, positions]: means, where token number n has contexts n × each and on. Where
        a token's real occurrences alone give a higher one, that counts."""
        picks, found = [n * each + k for n in tokens for k in range(each)], []
        rows = rows.repeat_interleave(each, 0)
        for start in range(0, len(picks), PART):
            with torch.no_grad():
                divergence, rise = self.harm(
                    picks[start : start + PART], rows[start : start + PART]
                )
            found.append(divergence if by_divergence else rise)
            yield
        nats = torch.cat(found).view(len(tokens), each, -1)
        is_real = self.is_real[picks].view(len(tokens), each, 1)
        return torch.fmax(nats.mean(1), (nats * is_real).sum(1) / is_real.sum(1))

    @torch.no_grad()
    def sway(self, row: Tensor) -> float:
        """With `row` in all contexts: by how many nats the original's likeliest next tokens move,
        as a root mean square. KL hardly sees any but the very likeliest."""
        picks = list(range(len(self._ids)))
        with leading_rows(self._model, row.expand(len(picks), -1)):
            new = self._logprobs(picks).gather(-1, self._top_ids)
        old = self._top.topk(LIKELIEST)
        return float((old.values - new.gather(-1, old.indices)).square().mean().sqrt())

    def _logprobs(self, picks: list[int]) -> Tensor:
        logits = self._rows.fork(picks).run(self._ids[picks], self._ids.shape[1])
        return logits.log_softmax(-1, dtype=torch.float32)


def _started(model: LanguageModel, head: Head, ids: Tensor) -> Steps[Rows]:
    """One batch that has been through `ids`, in passes of the best size if those can be joined."""
    can_join = model.forward.path == "shared-head"
    parts = []
    for part in ids.split(BEST_POSITIONS[model.device.type] // BEFORE if can_join else len(ids)):
        parts.append(head.start(len(part)))
        parts[-1].advance(part)
        yield
    [rows] = parts[0].join(parts, room=0)
    return rows
