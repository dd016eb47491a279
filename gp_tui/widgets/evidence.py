"""What was asked about a token and what the model answered."""

from textual.content import Content

from glitchprober.engine.escapes import printable, quoted, visible
from glitchprober.engine.records.probe import Probe
from glitchprober.engine.records.vocabulary import Verdict
from glitchprober.engine.runs.results import Results
from glitchprober.gp_tui.text import phrases
from glitchprober.gp_tui.widgets.lines import MUTED, VERDICT_STYLES, mark, styled

REASONS = {
    "padding": "no token has this id",
    "control": "a control token",
    "partial-utf8": "part of a UTF-8 character",
    "blank": "only white space",
}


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
    verdict, vocabulary = Verdict(results.verdicts[token]), results.vocabulary
    meaning = phrases.verdict_meanings(results.manifest)[verdict.name]
    if verdict == Verdict.untestable:
        meaning = vocabulary.role_of(token) or REASONS[vocabulary.reasons[token]]
    if cause := results.cause(token):
        meaning = f"{cause}, {phrases.CAUSE_MEANINGS[cause]}"
    flags = [
        *(["under-trained"] if results.undertrained[token] else []),
        *(["unreachable: no text encodes to it"] if vocabulary.unreachable[token] else []),
    ]
    lines = [
        Content.assemble(
            (quoted(vocabulary.texts[token]), "bold"), (f"  id {token}  ", MUTED), ", ".join(flags)
        ),
        Content.assemble((verdict.name, VERDICT_STYLES[verdict]), f": {meaning}"),
    ]
    if own_id := phrases.own_probability(results, token):
        lines.append(Content(own_id))
    return lines


def brief(results: Results, token: int) -> list[Content]:
    text = results.vocabulary.texts[token]
    return headline(results, token) + [
        Content(f"{printable(probe.name):<6} ") + exchange(probe, text, reply, passed)
        for probe, reply, passed in results.evidence(token)
    ]


def full(results: Results, token: int) -> list[Content]:
    def lines(text: str) -> str:
        return "\n".join(map(visible, text.split("\n")))

    shown = headline(results, token)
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
