"""A control token is not there to be copied, so only one whose rows look wrong is suspected."""

from collections.abc import Collection

from glitchprober.engine.diagnose.examiner import Examiner
from glitchprober.engine.records.diagnosis import Cause, Diagnosis
from glitchprober.engine.steps import Steps


def examine_control_tokens(
    examiner: Examiner, written: Collection[int]
) -> Steps[dict[int, Diagnosis]]:
    """The model is known to have `written` some."""
    vocabulary, known = examiner.vocabulary, examiner.checkup.diagnoses
    tokens = [t for t, why in vocabulary.reasons.items() if why == "control" and t not in known]
    noisy = examiner.hints.noisy_on_both_sides(tokens)
    causes: dict[int, Cause] = {}
    for token in tokens:
        if cause := _cause_by_looks(examiner, token, token in noisy, token in written):
            causes[token] = examiner.or_intrusive(token, cause)
    diagnoses = {token: Diagnosis(cause=cause) for token, cause in causes.items()}
    # Noise and copies of other rows may come back, which would prove nothing.
    testable = [token for token in causes if token not in noisy and vocabulary.indicator[token] > 0]
    for token, found in (yield from examiner.in_running_text(testable, most_carriers=1)).items():
        cause = None if found.has_come_back else causes[token]
        diagnoses[token] = Diagnosis(cause=cause, text_probability=found.probability)
    return diagnoses


def _cause_by_looks(
    examiner: Examiner, token: int, is_noisy: bool, is_written: bool
) -> Cause | None:
    """The output row counts only for a token that is there to end a reply."""
    vocabulary, hints = examiner.vocabulary, examiner.hints
    roles = vocabulary.roles.get(token, [])
    if is_written and hints.is_one_row(token):
        return None
    if "stop" in roles and hints.was_copied(token):  # a common way to start new markers
        return None
    bad_output = not is_written and (vocabulary.output_looks_untrained[token] or is_noisy)
    if vocabulary.looks_untrained[token] or is_noisy:
        return "unreadable" if "stop" in roles and not bad_output else "untrained"
    if bad_output and "stop" in roles and "start" not in roles:
        return "unspeakable"
    return None
