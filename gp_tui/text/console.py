"""What the console says about a question, apart from the two replies."""

from glitchprober.engine.escapes import printable, quoted
from glitchprober.engine.records.console import Answer
from glitchprober.engine.records.vocabulary import Verdict
from glitchprober.engine.runs.results import Results


def answer_lines(answer: Answer, results: Results) -> list[str]:
    texts, failed = results.vocabulary.texts, results.failed

    def label(token: int) -> str:
        return quoted(texts[token]) + (
            f"[{Verdict(results.verdicts[token]).name}]" * int(failed[token])
        )

    if len(answer.ids) == 1:
        lines = [_standing(answer, results)]
    else:
        lines = [f"{len(answer.ids)} tokens: {' '.join(map(label, answer.ids))}"]
    if answer.nearest:
        lines.append(f"Nearest entries: {'  '.join(f'{label(t)} #{t}' for t in answer.nearest)}")
    for token, reason in answer.left_alone.items():
        lines.append(f"{quoted(texts[token])} is left alone ({printable(reason)}).")
    for token in answer.outdated:
        lines.append(f"The patch of {quoted(texts[token])} is from version 0.1.0. Run `fix` again.")
    return lines


def _standing(answer: Answer, results: Results) -> str:
    [token] = answer.ids
    verdict = Verdict(results.verdicts[token])
    standing = {
        Verdict.normal: "healthy, and left alone",
        Verdict.untestable: f"untestable ({results.vocabulary.reasons.get(token)}), and left alone",
        Verdict.unchecked: "not scanned" + ", but healthy here" * bool(answer.original.passed),
    }.get(verdict, verdict.name + ", under-trained" * int(results.undertrained[token]))
    if cause := results.cause(token):
        standing = f"broken ({cause})"
    return f"{quoted(answer.text)} (id {token}) is {standing}{'; patched' * bool(answer.patched)}."
