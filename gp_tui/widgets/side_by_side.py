"""The console's answer: two replies with their differences marked, and ordinary sentences."""

import re
from difflib import SequenceMatcher

from textual.app import ComposeResult
from textual.containers import Horizontal
from textual.content import Content

from glitchprober.engine.escapes import visible
from glitchprober.engine.records.console import Answer, Side
from glitchprober.gp_tui.widgets.lines import MUTED, Lines, mark, styled


class SideBySide(Horizontal):
    def compose(self) -> ComposeResult:
        yield Lines("original", "Original")
        yield Lines("fixed", "Fixed")

    def show(self, answer: Answer | None) -> None:
        sides = (answer.original, answer.fixed) if answer else (Side(), Side())
        sentences = answer.sentences if answer else []
        for box, (side, other) in zip(self.query(Lines), (sides, sides[::-1]), strict=True):
            verdict = Content() if side.passed is None else mark(side.passed)
            lines = [verdict, _marked(side.reply, other)]
            for sentence in sentences:
                reply = sentence.fixed if box.id == "fixed" else sentence.original
                start = styled(visible(sentence.text), MUTED)
                lines += [Content(), start + Content(visible(reply))]
            box.set(lines)


def _marked(reply: str, other: Side) -> Content:
    if other.passed is None:
        return Content(visible(reply))
    words, others = (re.findall(r"\w+|\W", text) for text in (reply, other.reply))
    changes = SequenceMatcher(a=words, b=others, autojunk=False).get_opcodes()
    return Content.assemble(
        *(
            (
                visible("".join(words[start:end])),
                "" if change == "equal" else "bold underline $text-accent",
            )
            for change, start, end, _, _ in changes
        )
    )
