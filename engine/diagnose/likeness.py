"""What a token is like: its spelling in other tokens, and its nearest rows."""

from glitchprober.engine.diagnose.backend import Backend
from glitchprober.engine.diagnose.spelling import Speller
from glitchprober.engine.model.tokens import encode
from glitchprober.engine.records.diagnosis import Likeness


class Likenesses:
    def __init__(self, backend: Backend) -> None:
        vocabulary, tokenizer = backend.vocabulary, backend.model.tokenizer
        unfit = vocabulary.output_looks_untrained
        self.speller = Speller(vocabulary, unfit, lambda text: encode(tokenizer, [text])[0])
        self.hints = backend.hints()

    def of(self, tokens: list[int]) -> dict[int, Likeness]:
        return {
            token: Likeness(spelling=self.speller.spell(token) or [], neighbours=neighbours)
            for token, neighbours in zip(tokens, self.hints.neighbours(tokens), strict=True)
        }
