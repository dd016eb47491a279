"""Decides whether a token is broken, and why. Behaviour decides, and the weights are a hint."""

from collections.abc import Callable, Collection
from functools import cached_property
from itertools import chain

import numpy as np
import torch

from engine.diagnose.noise import NoiseTest
from engine.diagnose.running_text import Return, RunningText, enough
from engine.diagnose.spelling_test import READS_ABOVE, WRITES_ABOVE, SpellingTest
from engine.diagnosis import Cause, Checkup, Diagnosis
from engine.model.decoding import Decoder, Outcome
from engine.model.passes import Passes
from engine.model.tokens import encode
from engine.spelling import Speller
from engine.steps import Steps
from engine.vocabulary import Vocabulary

# Reading plus writing, for a row that looks like noise. A sound row has about 13, and noise 0 ± 2.
KNOWS_SPELLING_ABOVE = 4.5
FILLERS = 24

Evidence = dict[int, list[Outcome]]  # for each token, its outcome in each probe so far


def confirm(
    confirmation: list[Decoder],
    evidence: Evidence,
    tokens: list[int],
    clears: Callable[[int, Outcome], bool],
) -> Steps[list[int]]:
    """Puts each token to the confirmation probes until one clears it. Returns the rest."""
    for decoder in confirmation:
        outcomes = yield from decoder.test(tokens)
        for token in tokens:
            evidence[token].append(outcomes[token])
        tokens = [token for token in tokens if not clears(token, outcomes[token])]
    return tokens


class Examiner:
    def __init__(
        self,
        vocabulary: Vocabulary,
        confirmation: list[Decoder],
        words: list[int],
        checkup: Checkup,
    ) -> None:
        decoder = confirmation[0]
        model, probe = decoder.model, decoder.probe
        self._model, self._vocabulary, self._confirmation = model, vocabulary, confirmation
        self.checkup = checkup
        passes = Passes(model, probe.suppressed_ids, decoder.batching.open_rows)
        unfit = vocabulary.output_looks_untrained
        speller = Speller(vocabulary, unfit, lambda text: encode(model.tokenizer, [text])[0])
        self.running_text = RunningText(model, vocabulary, passes)
        self.spelling_test = SpellingTest(vocabulary, speller, probe, passes, words[-FILLERS:])

    def examine(self, evidence: Evidence) -> Steps[dict[int, Diagnosis]]:
        """Diagnoses the tokens that give reason to, and adds to their evidence."""
        known = {t: self.checkup.diagnoses[t] for t in evidence if t in self.checkup.diagnoses}
        tokens = [token for token in evidence if token not in known]
        doubtful = [t for t in tokens if not any(self._clears(t, seen) for seen in evidence[t])]
        in_text = yield from self._in_running_text(doubtful)
        doubtful = [t for t in doubtful if t not in in_text or not in_text[t].has_come_back]
        lost = yield from confirm(self._confirmation, evidence, doubtful, self._clears)

        noisy = self._output_noise.noisy(tokens)
        reading: dict[int, float] = {}
        writing: dict[int, float] = {}
        if self.checkup.spelling_test_fits:
            # Noise, or a copy of another token's rows, can come back as well as a trained row.
            twins = self._twins(sorted(set(tokens).difference(lost)))
            spelled = sorted({*lost, *noisy, *chain(*twins.values())})
            reading = yield from self.spelling_test.reading(spelled)
            writing = yield from self.spelling_test.writing(spelled)
            knows = {token: reading[token] + writing.get(token, 0) for token in spelled}
            lost += [t for t in noisy if t in writing and knows[t] < KNOWS_SPELLING_ABOVE]
            lost += [t for t in twins if t != max(twins[t], key=knows.__getitem__)]

        causes = {t: self._cause(t, t in noisy, reading.get(t), writing.get(t)) for t in lost}
        return known | {
            token: Diagnosis(
                cause=causes.get(token),
                text_probability=in_text[token].probability if token in in_text else None,
                reading=reading.get(token),
                writing=writing.get(token),
            )
            for token in tokens
            if token in in_text or token in reading or token in causes
        }

    def examine_control_tokens(self, written: Collection[int]) -> Steps[dict[int, Diagnosis]]:
        """A marker is not there to be copied, so only one whose rows look wrong is tested. The
        model is known to have `written` some."""
        vocabulary = self._vocabulary
        tokens = [t for t, reason in vocabulary.reasons.items() if reason == "control"]
        tokens = [token for token in tokens if token not in self.checkup.diagnoses]
        noisy = self._output_noise.noisy(tokens)
        if noisy and not self._model.is_tied:
            noisy &= NoiseTest(self._model.embeddings).noisy(tokens)
        causes = {t: self._cause_by_looks(t, t in noisy, t in written) for t in tokens}
        suspects = [token for token in tokens if causes[token]]
        # Noise and copies of other rows may come back, which would prove nothing.
        testable = [t for t in suspects if t not in noisy and vocabulary.indicator[t] > 0]
        in_text = yield from self._in_running_text(testable, most_carriers=1)
        diagnoses = {token: Diagnosis(cause=causes[token]) for token in suspects}
        for token, found in in_text.items():
            cause = None if found.has_come_back else causes[token]
            diagnoses[token] = Diagnosis(cause=cause, text_probability=found.probability)
        return diagnoses

    def _cause_by_looks(self, token: int, is_noisy: bool, is_written: bool) -> Cause | None:
        """Of a control token. Its output row counts only if it is there to end a reply."""
        vocabulary, roles = self._vocabulary, self._vocabulary.roles.get(token, [])
        if (is_written and self._is_one_row(token)) or self._was_copied(token):
            return None
        bad_output = not is_written and (vocabulary.output_looks_untrained[token] or is_noisy)
        if vocabulary.looks_untrained[token] or is_noisy:
            is_writable = "stop" in roles and not bad_output
            return "unreadable" if is_writable else self._or_intrusive(token, "untrained")
        if bad_output and "stop" in roles and "start" not in roles:
            return self._or_intrusive(token, "unspeakable")
        return None

    def _was_copied(self, token: int) -> bool:
        """Whether this is a stop token whose row went to newer tokens, as is often done."""
        if self._vocabulary.indicator[token] or "stop" not in self._vocabulary.roles.get(token, []):
            return False
        twins = self._same_input_row(token)
        return len(twins) > 1 and twins[0] == token and bool(self._model.embeddings[token].any())

    def suspects(self, tokens: list[int]) -> set[int]:
        """Those whose output rows look wrong."""
        looks = self._vocabulary.output_looks_untrained
        return {token for token in tokens if looks[token]} | self._output_noise.noisy(tokens)

    def _twins(self, tokens: list[int]) -> dict[int, list[int]]:
        """For those whose row may be a copy: the testable tokens that have it."""
        indicator, reasons = self._vocabulary.indicator, self._vocabulary.reasons
        return {
            token: [twin for twin in self._same_input_row(token) if twin not in reasons]
            for token in tokens
            if indicator[token] == 0
        }

    def _same_input_row(self, token: int) -> list[int]:
        """For a token with an indicator of 0, as all copies have."""
        rows, candidates = self._model.embeddings, np.flatnonzero(self._vocabulary.indicator == 0)
        is_same = (rows[candidates] == rows[token]).all(1).cpu().numpy()
        return [int(twin) for twin in candidates[is_same]]

    def _in_running_text(
        self, tokens: list[int], most_carriers: int | None = None
    ) -> Steps[dict[int, Return]]:
        if not self.checkup.running_text_fits:
            return {}
        return (yield from self.running_text.test(tokens, most_carriers))

    def _clears(self, token: int, outcome: Outcome) -> bool:
        """The text alone is not enough, since " lisbon" passes for " Lisbon"."""
        is_likely = outcome.probability >= enough(self._vocabulary, token)
        return outcome.passed and (outcome.by_own_id or is_likely)

    def _cause(
        self, token: int, is_noisy: bool, reading: float | None, writing: float | None
    ) -> Cause:
        """Of a broken token. `is_noisy` is about its output row."""
        vocabulary, is_one_row = self._vocabulary, self._is_one_row(token)
        bad_input = vocabulary.looks_untrained[token] or (is_noisy and is_one_row)
        bad_output = vocabulary.output_looks_untrained[token] or is_noisy
        is_read = bad_output if reading is None else reading >= READS_ABOVE
        if is_read and not bad_input:
            return self._or_intrusive(token, "unspeakable")
        is_writable = writing is None or writing >= WRITES_ABOVE
        if is_writable and not bad_output and not is_one_row:
            return "unreadable"
        return self._or_intrusive(token, "untrained")

    def _or_intrusive(self, token: int, cause: Cause) -> Cause:
        """A token that the model cannot write on purpose should not be likely anywhere."""
        if cause != "unreadable" and token in self.checkup.frequent_ids:
            return "intrusive"
        return cause

    def _is_one_row(self, token: int) -> bool:
        rows = self._model.embeddings[token], self._model.output_embeddings[token]
        return torch.equal(*(row.cpu() for row in rows))

    @cached_property
    def _output_noise(self) -> NoiseTest:
        return NoiseTest(self._model.output_embeddings)
