"""Contexts in which a token occurs, or could."""

from dataclasses import dataclass
from itertools import chain

import numpy as np

from glitchprober.engine.model.language_model import LanguageModel
from glitchprober.engine.model.tokens import encode
from glitchprober.engine.records.vocabulary import Ids
from glitchprober.engine.runs.folder import Arrays

BEFORE, AFTER = 10, 3  # tokens of a context on each side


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
class Library:
    real: list[Stream]  # the user's files first
    written: Arrays | None  # by the model; not needed for tokens that look untrained

    def share(self, token: int) -> float:
        """Of all tokens, in the kind of text where this one is most frequent."""
        # A short file of the user's would make any token in it look frequent.
        shares = [len(text.places(token)) / max(len(text.ids), 20_000) for text in self.real]
        return max([*shares, float(self.written["share"][token]) if self.written else 0])

    def contexts(self, token: int, count: int, invent: bool) -> Ids:
        """[contexts, BEFORE + 1 + AFTER], at most that many. Real occurrences from each text in
        turn; with `invent`, also the places in the model's writing where the token is likeliest."""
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
        return found
