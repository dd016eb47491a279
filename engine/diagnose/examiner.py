"""Decides whether a token is broken, and why. Behaviour decides, and the weights are a hint."""

from collections.abc import Callable
from itertools import chain

from glitchprober.engine.diagnose.backend import Backend
from glitchprober.engine.diagnose.likeness import Likenesses
from glitchprober.engine.diagnose.running_text import Return, RunningText, enough
from glitchprober.engine.diagnose.spelling_test import READS_ABOVE, WRITES_ABOVE
from glitchprober.engine.probes.replies import Outcome, Tester
from glitchprober.engine.records.diagnosis import Cause, Checkup, Diagnosis
from glitchprober.engine.steps import Steps

# For a row that looks like noise: its slope, reading and writing together. Noise has 0 ± 2.5.
TRAINED_ABOVE = 7.0
FILLERS = 24
MOST_DESCRIBED = 64  # broken tokens of a block whose neighbours are stored; others are on demand

Evidence = dict[int, list[Outcome]]  # for each token, its outcome in each probe so far


def confirm(
    confirmation: list[Tester],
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
        backend: Backend,
        confirmation: list[Tester],
        common_words: list[int],
        checkup: Checkup,
    ) -> None:
        model, vocabulary, probe = backend.model, backend.vocabulary, confirmation[0].probe
        self.vocabulary, self.checkup, self._confirmation = vocabulary, checkup, confirmation
        self.likenesses = Likenesses(backend)
        self.hints, speller = self.likenesses.hints, self.likenesses.speller
        fillers = common_words[-FILLERS:]
        self.running_text = RunningText(model, vocabulary, backend.scorer(probe))
        self.spelling_test = backend.spelling_test(speller, probe, fillers)

    def examine(self, evidence: Evidence) -> Steps[dict[int, Diagnosis]]:
        """Diagnoses the tokens that give reason to, and adds to their evidence."""
        known = {t: self.checkup.diagnoses[t] for t in evidence if t in self.checkup.diagnoses}
        tokens = [token for token in evidence if token not in known]
        doubtful = [t for t in tokens if not any(self._clears(t, seen) for seen in evidence[t])]
        in_text = yield from self.in_running_text(doubtful)
        doubtful = [t for t in doubtful if t not in in_text or not in_text[t].has_come_back]
        broken = yield from confirm(self._confirmation, evidence, doubtful, self._clears)

        noisy = self.hints.noisy_outputs(tokens)
        reading: dict[int, float] = {}
        writing: dict[int, float] = {}
        if self.checkup.spelling_test_fits:
            # Noise, or a copy of another token's rows, can come back as well as a trained row.
            twins = self._testable_twins(set(tokens).difference(broken))
            spelled = sorted({*broken, *noisy, *chain(*twins.values())})
            reading = yield from self.spelling_test.reading(spelled)
            writing = yield from self.spelling_test.writing(spelled)
            knows = {token: reading[token] + writing.get(token, 0) for token in spelled}
            broken += [t for t in noisy if t in writing and noisy[t] + knows[t] < TRAINED_ABOVE]
            broken += [t for t in twins if t != max(twins[t], key=knows.__getitem__)]

        causes = {t: self._cause(t, t in noisy, reading.get(t), writing.get(t)) for t in broken}
        likenesses = self.likenesses.of(list(causes)[:MOST_DESCRIBED])
        return known | {
            token: Diagnosis(
                cause=causes.get(token),
                text_probability=in_text[token].probability if token in in_text else None,
                reading=reading.get(token),
                writing=writing.get(token),
                likeness=likenesses.get(token),
            )
            for token in tokens
            if token in in_text or token in reading or token in causes
        }

    def in_running_text(
        self, tokens: list[int], most_carriers: int | None = None
    ) -> Steps[dict[int, Return]]:
        if not self.checkup.running_text_fits:
            return {}
        return (yield from self.running_text.test(tokens, most_carriers))

    def or_intrusive(self, token: int, cause: Cause) -> Cause:
        """A token that the model cannot write on purpose should not be likely anywhere."""
        if cause != "unreadable" and token in self.checkup.frequent_ids:
            return "intrusive"
        return cause

    def _clears(self, token: int, outcome: Outcome) -> bool:
        """The text alone is not enough, since " lisbon" passes for " Lisbon"."""
        is_likely = outcome.probability >= enough(self.vocabulary, token)
        return outcome.passed and (outcome.by_own_id or is_likely)

    def _testable_twins(self, tokens: set[int]) -> dict[int, list[int]]:
        """For each of `tokens` whose row may be a copy."""
        indicator, reasons = self.vocabulary.indicator, self.vocabulary.reasons
        return {
            token: [twin for twin in self.hints.twins(token) if twin not in reasons]
            for token in tokens
            if indicator[token] == 0
        }

    def _cause(
        self, token: int, is_noisy: bool, reading: float | None, writing: float | None
    ) -> Cause:
        """Of a broken token. `is_noisy` is about its output row."""
        vocabulary, is_one_row = self.vocabulary, self.hints.is_one_row(token)
        bad_input = vocabulary.looks_untrained[token] or (is_noisy and is_one_row)
        bad_output = vocabulary.output_looks_untrained[token] or is_noisy
        is_read = bad_output if reading is None else reading >= READS_ABOVE
        if is_read and not bad_input:
            return self.or_intrusive(token, "unspeakable")
        if writing is None:  # a blank input row points to an accident, a short one to no training
            is_writable = vocabulary.indicator[token] == 0
        else:
            is_writable = writing >= WRITES_ABOVE
        if is_writable and not bad_output and not is_one_row:
            return "unreadable"
        return self.or_intrusive(token, "untrained")
