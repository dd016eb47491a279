"""Spells a token's text in healthy tokens."""

from collections.abc import Callable

from glitchprober.engine.records.vocabulary import Flags, Vocabulary

LONGEST_PIECE = 24  # characters


class Speller:
    def __init__(
        self, vocabulary: Vocabulary, unfit: Flags, encode: Callable[[str], list[int]]
    ) -> None:
        """No spelling uses an `unfit` token, or one that looks untrained."""
        unfit = unfit | vocabulary.looks_untrained | vocabulary.unreachable
        self._texts, self._encode = vocabulary.texts, encode
        self._healthy = {
            text: token
            for token, text in enumerate(vocabulary.texts)
            if not unfit[token] and token not in vocabulary.reasons
        }

    def spell(self, token: int) -> list[int] | None:
        """The fewest pieces, and among those the earliest in the vocabulary: the most common."""
        text = self._texts[token]
        options = (self._shortest(form, token) for form in (text, text.strip()))
        return min(filter(None, options), key=_cost, default=None)

    def _shortest(self, text: str, token: int) -> list[int] | None:
        best: dict[int, list[int]] = {0: []}  # by the number of characters spelled
        for end in range(1, len(text) + 1):
            options = [
                [*best[start], self._healthy[text[start:end]]]
                for start in range(max(0, end - LONGEST_PIECE), end)
                if start in best and self._healthy.get(text[start:end], token) != token
            ]
            if not options and end - 1 in best:  # a character that only bytes can spell
                pieces = self._encode(text[end - 1])
                options = [] if token in pieces else [best[end - 1] + pieces]
            if options:
                best[end] = min(options, key=_cost)
        return best.get(len(text))


def _cost(pieces: list[int]) -> tuple[int, int]:
    return len(pieces), sum(pieces)
