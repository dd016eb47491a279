"""What was asked about a token and what the model answered."""

import math

from textual.content import Content

from glitchprober.engine.escapes import printable, quoted, visible
from glitchprober.engine.records.diagnosis import Likeness
from glitchprober.engine.records.probe import Probe
from glitchprober.engine.records.vocabulary import Verdict
from glitchprober.engine.runs.results import Results
from glitchprober.gp_tui.text import token_page
from glitchprober.gp_tui.widgets.lines import MUTED, VERDICT_STYLES, mark, styled


def exchange(probe: Probe, text: str, reply: str, passed: bool, context: int = 10) -> Content:
    """On one line: the end of the prompt with the token marked, and the reply."""
    tail = visible(probe.tail_text)
    tail = tail if len(tail) <= 2 * context else f"{tail[:context]}…{tail[-context:]}"
    return Content.assemble(
        mark(passed),
        (f" …{visible(probe.head_text[-context:])}", MUTED),
        (visible(text), "bold underline"),
        (f"{tail} → ", MUTED),
        quoted(reply),
    )


def headline(results: Results, token: int) -> list[Content]:
    verdict = Verdict(results.verdicts[token])
    return [
        Content.assemble(
            (quoted(results.vocabulary.texts[token]), "bold"),
            (f"  id {token}  ", MUTED),
            (verdict.name, VERDICT_STYLES[verdict]),
        ),
        Content(token_page.verdict_sentence(results, token)),
    ]


def brief(results: Results, token: int) -> list[Content]:
    probability = token_page.evidence(results, token, None).get("Probability")
    lines = headline(results, token) + ([Content(probability)] if probability else [])
    return lines + _exchanges(results, token)


def _exchanges(results: Results, token: int) -> list[Content]:
    text = results.vocabulary.texts[token]
    return [
        Content(f"{printable(probe.name):<6} ") + exchange(probe, text, reply, passed)
        for probe, reply, passed in results.evidence(token)
    ]


def full(results: Results, token: int, likeness: Likeness | None, remark: str) -> list[Content]:
    def lines(text: str) -> str:
        return "\n".join(map(visible, text.split("\n")))

    shown = [*headline(results, token), Content()]
    for heading, text in token_page.evidence(results, token, likeness).items():
        shown.append(Content.assemble((f"{heading}: ", "bold"), text))
    if remark:
        shown.append(styled(remark, MUTED))
    shown += [Content(), *_exchanges(results, token)]
    if not math.isnan(score := results.score[token]):
        guess = "fail" if score > 0 else "pass"
        shown.append(styled(f"The SVM expects it to {guess} (score {score:.3g}).", MUTED))
    for probe, reply, passed in results.evidence(token):
        shown += [
            Content(),
            Content.assemble((f"Probe {printable(probe.name)}  ", "bold"), mark(passed)),
            Content.assemble(
                (lines(probe.head_text), MUTED),
                (visible(results.vocabulary.texts[token]), "bold underline"),
                (lines(probe.tail_text), MUTED),
            ),
            styled("Reply: ", "bold") + quoted(reply),
        ]
    return shown
