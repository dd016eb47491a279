"""What the console says about a question, apart from the two replies."""

from engine.escapes import printable, quoted
from engine.runs.results import Results
from engine.trial import Trial
from engine.vocabulary import Verdict


def trial_lines(trial: Trial, results: Results) -> list[str]:
    texts, failed = results.vocabulary.texts, results.failed

    def label(token: int) -> str:
        return quoted(texts[token]) + (
            f"[{Verdict(results.verdicts[token]).name}]" * int(failed[token])
        )

    if len(trial.ids) == 1:
        lines = [_standing(trial, results)]
    else:
        lines = [f"{len(trial.ids)} tokens: {' '.join(map(label, trial.ids))}"]
    if trial.nearest:
        lines.append(f"Nearest entries: {'  '.join(f'{label(t)} #{t}' for t in trial.nearest)}")
    for token, reason in trial.left_alone.items():
        lines.append(f"{quoted(texts[token])} is left alone ({printable(reason)}).")
    for token in trial.outdated:
        lines.append(f"The patch of {quoted(texts[token])} is from version 0.1.0. Run `fix` again.")
    return lines


def _standing(trial: Trial, results: Results) -> str:
    [token] = trial.ids
    verdict = Verdict(results.verdicts[token])
    standing = {
        Verdict.normal: "healthy, and left alone",
        Verdict.untestable: f"untestable ({results.vocabulary.reasons.get(token)}), and left alone",
        Verdict.unchecked: "not scanned" + ", but healthy here" * bool(trial.original.passed),
    }.get(verdict, verdict.name + ", under-trained" * int(results.undertrained[token]))
    if cause := results.cause(token):
        standing = f"broken ({cause})"
    return f"{quoted(trial.text)} (id {token}) is {standing}{'; patched' * bool(trial.patched)}."
