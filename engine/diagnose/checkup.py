"""What is checked before any token is: the tokenizer, the rows that spoil every reply, the control
tokens, and whether a chat model stops."""

from collections.abc import Iterable

import numpy as np

from glitchprober.engine.diagnose import intrusion, stopping, tokenizer_fit
from glitchprober.engine.diagnose.backend import Backend
from glitchprober.engine.diagnose.control_tokens import examine_control_tokens
from glitchprober.engine.diagnose.examiner import Examiner
from glitchprober.engine.diagnose.running_text import COMES_BACK
from glitchprober.engine.diagnose.spelling_test import READS_ABOVE, WRITES_ABOVE
from glitchprober.engine.errors import InputError, JobError
from glitchprober.engine.jobs.progress import Reporter
from glitchprober.engine.model.language_model import LanguageModel
from glitchprober.engine.probes.replies import Tester
from glitchprober.engine.records import findings
from glitchprober.engine.records.diagnosis import Cause, Checkup, Diagnosis, Finding
from glitchprober.engine.records.probe import Probe
from glitchprober.engine.steps import Steps

CONTROL_WORDS = 10
FIT_SHARE = 0.7  # of those, for a test to be used
REPLY_ROOM = 40


def warm_up(model: LanguageModel, ids: list[int], reporter: Reporter) -> None:
    """The model's first pass. If it fails on NaN, a weight that holds one is the finding."""
    longest = min(len(ids) + REPLY_ROOM, model.context_length)
    ids = [token for token in ids if token < model.rows][: longest - 2]
    try:
        model.forward.check(ids, longest)
    except JobError as error:
        weights = model.module.named_parameters()
        spoiled = [n for n, w in weights if w.is_floating_point() and not w.isfinite().all()]
        if not spoiled:
            raise
        reporter.update(findings=(findings.non_finite_weights(spoiled),))
        raise InputError("No token can be judged with these weights.") from error


class Examination:
    """`check_model`, then `check_tokens`. Between them, probes are chosen with `hijackers`
    suppressed. The reporter has the findings so far, in case the scan stops there."""

    def __init__(self, subject: findings.Subject, backend: Backend, reporter: Reporter) -> None:
        self._subject, self._backend, self._reporter = subject, backend, reporter
        self._model, self._vocabulary = backend.model, backend.vocabulary
        self.checkup = Checkup()
        self.hijackers: list[int] = []

    def check_model(self, scan_anyway: bool) -> Steps[None]:
        backend, model = self._backend, self._model
        self._add_causes(backend.loaded.non_finite_ids if backend.loaded else [], "non-finite")
        if garbled := tokenizer_fit.round_trip_findings(model):
            self._update(findings=garbled)
            if not scan_anyway:
                raise InputError("No token can be judged through this tokenizer.")
            return
        taken = yield from backend.probability_taken()
        if taken is not None:
            order = np.argsort(-taken, kind="stable")
            self.hijackers = order[taken[order] > intrusion.HIJACKS_ABOVE].tolist()
            self._update(frequent_ids=order[taken[order] > intrusion.FREQUENT_ABOVE].tolist())
            reasons, frequent = self._vocabulary.reasons, self.checkup.frequent_ids
            padding = [token for token in frequent if reasons.get(token) == "padding"]
            self._add_causes([*self.hijackers, *padding], "intrusive")
        answers = yield from stopping.ask_questions(backend, self.hijackers)
        stops = stopping.stop_findings(backend, answers)
        explained = [answer.end_id for answer in answers if answer.end_id is not None]
        self._update(answers=answers, findings=[*stops, *backend.config_findings(explained)])

    @property
    def can_judge(self) -> bool:
        """Whether a failure would be the fault of the weights."""
        return not tokenizer_fit.round_trip_findings(self._model)

    def check_tokens(self, confirmation: list[Tester], words: list[int]) -> Steps[Examiner]:
        """`words` are common ones."""
        examiner = Examiner(self._backend, confirmation, words, self.checkup)
        yield from self._check_tests(examiner, words[:CONTROL_WORDS])
        examiner.checkup = self.checkup
        written = {answer.end_id for answer in self.checkup.answers if answer.end_id is not None}
        diagnoses = yield from examine_control_tokens(examiner, written)
        # An intruder spoils other tokens' replies, so it is looked for outside --ids too.
        frequent = [t for t in self.checkup.frequent_ids if t not in self._vocabulary.reasons]
        suspects = sorted(examiner.hints.odd_outputs(frequent))
        examined = yield from examiner.examine({token: [] for token in suspects})
        diagnoses |= {t: found for t, found in examined.items() if found.cause == "intrusive"}
        self._update(diagnoses=self.checkup.diagnoses | diagnoses)
        examiner.checkup = self.checkup
        return examiner

    def _check_tests(self, examiner: Examiner, words: list[int]) -> Steps[None]:
        """As with a probe, a test that common words fail says nothing about tokens."""

        def fits(passes: list[bool]) -> bool:
            return sum(passes) >= FIT_SHARE * max(len(passes), 1)

        in_text = yield from examiner.running_text.test(words, most_carriers=1)
        reading = yield from examiner.spelling_test.reading(words)
        writing = yield from examiner.spelling_test.writing(words)
        spelled = [reading[t] >= READS_ABOVE and writing[t] >= WRITES_ABOVE for t in writing]
        self._update(
            running_text_fits=fits([found.probability >= COMES_BACK for found in in_text.values()]),
            spelling_test_fits=fits(spelled),
        )

    def _add_causes(self, tokens: Iterable[int], cause: Cause) -> None:
        added = dict.fromkeys(tokens, Diagnosis(cause=cause))
        self._update(diagnoses=self.checkup.diagnoses | added)

    def _update(self, **changes: object) -> None:
        self.checkup = self.checkup.model_copy(update=changes)
        causes = {t: found.cause for t, found in self.checkup.diagnoses.items() if found.cause}
        found: list[Finding] = findings.collect(
            self.checkup.findings, causes, self._vocabulary, self._subject
        )
        self._reporter.update(findings=tuple(found))


def notes_on(checkup: Checkup, backend: Backend, probes: list[Probe]) -> list[str]:
    """What was not tested, or not as the model is."""
    notes = []
    if not backend.loaded:
        notes.append(
            "A server shows no weights, so there is no SVM, control tokens are not judged, "
            "and causes rest on replies alone."
        )
    if probes[0].suppressed_ids:
        notes.append("Tokens that take over every reply are suppressed in the probes.")
    if not checkup.frequent_ids:
        notes.append("The model cannot follow ordinary text, so no intruder was looked for.")
    if backend.model.tokenizer.chat_template and not checkup.answers:
        notes.append("The chat template cannot be run, so there was no stop check.")
    if not probes[1:]:
        return [*notes, "No confirmation probe can be used, so failures stay fragile."]
    if not checkup.running_text_fits:
        notes.append("The model cannot copy in running text, so only probes confirm failures.")
    if not checkup.spelling_test_fits:
        basis = "rest on the weights" if backend.loaded else "are not told apart"
        notes.append(f"The model does not know spellings, so causes {basis}.")
    return notes
