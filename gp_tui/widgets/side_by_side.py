"""The console's answer: two replies, each marked from where they first differ."""

from textual.app import ComposeResult
from textual.containers import HorizontalGroup, VerticalScroll
from textual.content import Content

from glitchprober.engine.escapes import printable, visible
from glitchprober.engine.records.console import Answer, Side
from glitchprober.gp_tui.text.console import DIFFERENCE, ending, split_at_difference
from glitchprober.gp_tui.widgets.lines import MUTED, Lines, mark, styled


class SideBySide(VerticalScroll):
    def compose(self) -> ComposeResult:
        with HorizontalGroup():
            yield Lines("original", "Original")
            yield Lines("fixed", "Fixed")

    def show(self, answer: Answer | None) -> None:
        for box, other in zip(self.query(Lines), ("fixed", "original"), strict=True):
            box.set(_column(answer, str(box.id), other) if answer else [])


def _column(answer: Answer, side: str, other: str) -> list[Content]:
    own: Side = getattr(answer, side)
    lines = [_marked(own.reply, getattr(answer, other).reply) + styled(ending(own), MUTED)]
    passes = {answer.probe: own.passed}
    passes |= {probe.name: getattr(probe, side) for probe in answer.confirmation}
    for outcome in (False, True):
        if names := [name for name, passed in passes.items() if passed is outcome]:
            lines.append(mark(outcome) + styled(printable(f" {', '.join(names)}"), MUTED))
    for sentence in answer.sentences:
        reply = _marked(getattr(sentence, side), getattr(sentence, other))
        lines += [Content(), styled(visible(sentence.text), MUTED) + reply]
    return lines


def _marked(reply: str, other: str) -> Content:
    same, rest = split_at_difference(reply, other)
    if not rest:
        return Content(visible(same))
    return Content.assemble(visible(same), (DIFFERENCE + visible(rest), "bold $text-accent"))
