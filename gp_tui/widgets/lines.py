"""Text from a model or a file goes on screen as content, never as markup."""

from collections.abc import Iterable

from textual.content import Content
from textual.widgets import Static

from glitchprober.engine.records.vocabulary import Verdict

GOOD, BAD, DOUBTFUL, MUTED = "$text-success", "$text-error", "$text-warning", "$text-muted"
VERDICT_STYLES = {
    Verdict.normal: GOOD,
    Verdict.fragile: DOUBTFUL,
    Verdict.glitch: BAD,
    Verdict.untestable: MUTED,
    Verdict.unchecked: MUTED,
}


class Lines(Static):
    """A box of lines that redraws only when they change."""

    def __init__(self, id: str | None = None, title: str = "", classes: str = "") -> None:
        super().__init__(id=id, classes=f"{classes} box" if title else classes, markup=False)
        self.border_title = title or None
        self._shown = Content()

    def set(self, lines: Iterable[Content | str]) -> None:
        content = Content("\n").join(Content(x) if isinstance(x, str) else x for x in lines)
        if not content.is_same(self._shown):
            self._shown = content
            self.update(content, layout=self.styles.height is None or self.styles.height.is_auto)


def styled(text: str, style: str) -> Content:
    return Content.styled(text, style)


def mark(passed: bool) -> Content:
    return styled("pass", GOOD) if passed else styled("FAIL", f"bold {BAD}")


def bar(share: float, width: int, style: str = "$primary") -> Content:
    filled = round(share * width)
    return Content.assemble(("━" * filled, style), ("┄" * (width - filled), MUTED))
