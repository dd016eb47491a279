"""The test in running text.

A probe asks for a token alone, at the start of an answer, where a word ending or a closing bracket
does not belong. A carrier repeats it between other pieces, and reads the probability of its own id.
"""

import math
import re
from typing import NamedTuple

from glitchprober.engine.model.language_model import Tokenized
from glitchprober.engine.probes.passes import Prompt, Scorer
from glitchprober.engine.probes.prompts import encode_head, encode_tail
from glitchprober.engine.records.vocabulary import Vocabulary
from glitchprober.engine.steps import Steps
from glitchprober.profiles.diagnosis import Carrier, load_carriers

# The probability at which a token's own id has come back. A row that looks untrained has to do
# better, since nearly any row can be copied a little.
COMES_BACK, COMES_BACK_DESPITE_LOOKS = 0.01, 0.2
# A piece that follows only one word, such as "nsylvania", starts so low that it never gets there.
# If its rows look sound, it is enough that repeating it raises it this much, to at least this.
LEAST_RISE, LEAST_RISEN = 1000, 1e-4


class Return(NamedTuple):
    probability: float  # the best so far
    has_come_back: bool


def enough(vocabulary: Vocabulary, token: int) -> float:
    # At 0 a row is blank, and never comes back, or has a twin, and shares its probability.
    looks_untrained = vocabulary.looks_untrained[token] and vocabulary.indicator[token] > 0
    return COMES_BACK_DESPITE_LOOKS if looks_untrained else COMES_BACK


class RunningText:
    def __init__(self, model: Tokenized, vocabulary: Vocabulary, scorer: Scorer) -> None:
        self._model, self._vocabulary, self._scorer = model, vocabulary, scorer
        self._carriers = load_carriers()
        self._looks_sound = ~(vocabulary.looks_untrained | vocabulary.output_looks_untrained)

    def test(self, tokens: list[int], most_carriers: int | None = None) -> Steps[dict[int, Return]]:
        """Each token's carriers are tried in turn until it comes back."""
        texts, found = self._vocabulary.texts, dict.fromkeys(tokens, Return(0.0, False))
        for carrier in self._carriers[:most_carriers]:
            waiting = [token for token in found if not found[token].has_come_back]
            suited = [token for token in waiting if re.search(carrier.pattern, texts[token])]
            for token, new in (yield from self._carry(carrier, suited)).items():
                best = max(found[token].probability, new.probability)
                found[token] = Return(best, new.has_come_back)
        return found

    def _carry(self, carrier: Carrier, tokens: list[int]) -> Steps[dict[int, Return]]:
        if not tokens:
            return {}
        head_ids = encode_head(self._model, carrier.opening)
        between = encode_tail(self._model.tokenizer, carrier.between)
        if max(head_ids + between) >= self._model.rows:
            return {}
        prompts = [Prompt([token, *between] * carrier.times, [token]) for token in tokens]
        logprobs = yield from self._scorer.logprobs(head_ids, prompts)
        found = {}
        for token, probability in zip(tokens, map(math.exp, logprobs), strict=True):
            found[token] = Return(probability, probability >= enough(self._vocabulary, token))
        low = [token for token in tokens if not found[token].has_come_back]
        low = [t for t in low if self._looks_sound[t] and found[t].probability >= LEAST_RISEN]
        priors = yield from self._scorer.logprobs_after(head_ids, between, low)  # with none shown
        for token, prior in zip(low, map(math.exp, priors), strict=True):
            probability = found[token].probability
            found[token] = Return(probability, probability >= LEAST_RISE * prior)
        return found
