"""A table that draws only the rows in sight, so that its size costs nothing."""

import math
from typing import ClassVar

import numpy as np
from rich.cells import cell_len, set_cell_size
from rich.segment import Segment
from textual import events
from textual.binding import Binding, BindingType
from textual.geometry import Region, Size
from textual.message import Message
from textual.scroll_view import ScrollView
from textual.strip import Strip

from glitchprober.engine.escapes import quoted
from glitchprober.engine.records.vocabulary import Ids, Verdict
from glitchprober.engine.runs.results import Results

HEADER = ("id", "token", "verdict", "why", "chance", "says")
FAR = 10**9


class TokenTable(ScrollView, can_focus=True):
    COMPONENT_CLASSES: ClassVar[set[str]] = {
        f"token-table--{part}" for part in ("header", "cursor", *(v.name for v in Verdict))
    }
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up,k", "move(-1)", "Up", show=False, id="table.up"),
        Binding("down,j", "move(1)", "Down", show=False, id="table.down"),
        Binding("pageup", "page(-1)", "Page up", show=False, id="table.page-up"),
        Binding("pagedown", "page(1)", "Page down", show=False, id="table.page-down"),
        Binding("home,g", f"move(-{FAR})", "First", show=False, id="table.first"),
        Binding("end,G", f"move({FAR})", "Last", show=False, id="table.last"),
    ]

    class Moved(Message):
        """The cursor is on another token."""

    def __init__(self) -> None:
        super().__init__()
        self.ids: Ids = np.empty(0, dtype=np.int64)
        self.cursor = 0
        self._results: Results | None = None
        self._undertrained = np.empty(0, dtype=bool)

    @property
    def token(self) -> int | None:
        return int(self.ids[self.cursor]) if len(self.ids) else None

    def show(self, results: Results | None, ids: Ids, keep_place: bool) -> None:
        """At the top, the table follows new verdicts. Elsewhere it stays on its token."""
        found = np.flatnonzero(ids == (self.token if keep_place and self.cursor else -1))
        cursor = int(found[0]) if len(found) else min(self.cursor * keep_place, len(ids) - 1)
        top = self.scroll_offset.y + cursor - self.cursor if keep_place else 0
        self._results, self.ids, self.cursor = results, ids, max(cursor, 0)
        if results:
            self._undertrained = results.undertrained
        self.virtual_size = Size(0, len(ids) + 1)
        self.scroll_to(y=top, animate=False, immediate=True)
        self.refresh()
        self.post_message(self.Moved())

    def action_move(self, rows: int) -> None:
        self.cursor = max(0, min(self.cursor + rows, len(self.ids) - 1))
        self.scroll_to_region(Region(0, self.cursor, 1, 2), animate=False, immediate=True)
        self.refresh()
        self.post_message(self.Moved())

    def action_page(self, pages: int) -> None:
        self.action_move(pages * (self.size.height - 1))

    def on_click(self, event: events.Click) -> None:
        if (offset := event.get_content_offset(self)) and offset.y:
            self.action_move(self.scroll_offset.y + offset.y - 1 - self.cursor)

    def render_line(self, y: int) -> Strip:
        width, row = self.scrollable_content_region.width, self.scroll_offset.y + y - 1
        style = verdict_style = self.rich_style
        if y == 0:
            cells, pointer = HEADER, " "
            style = verdict_style = self.get_component_rich_style("token-table--header")
        elif self._results and row < len(self.ids):
            cells = self._cells(self._results, int(self.ids[row]))
            pointer = "▸" if row == self.cursor else " "
            verdict_style = self.get_component_rich_style(f"token-table--{cells[2]}")
            if row == self.cursor:
                style = verdict_style = self.get_component_rich_style("token-table--cursor")
        else:
            return Strip.blank(width, style)
        token, text, verdict, flags, chance, reply = cells
        room = max(width - 41, 16)
        text_width = min(room * 3 // 5, 48)
        segments = [
            Segment(f"{pointer}{token:>6} {_fit(text, text_width)} ", style),
            Segment(f"{verdict:<11}", verdict_style),
            Segment(f"{_fit(flags, 13)}{chance:>6}  {_fit(reply, room - text_width)}", style),
        ]
        return Strip(segments).adjust_cell_length(width, style)

    def _cells(self, results: Results, token: int) -> tuple[str, str, str, str, str, str]:
        vocabulary, chance = results.vocabulary, results.probabilities[token]
        flags = (
            results.cause(token) or "",
            "undertrained" if self._undertrained[token] else "",
            vocabulary.reasons.get(token, ""),
            "unreachable" if vocabulary.unreachable[token] else "",
        )
        replies = results.replies.get(token)
        return (
            str(token),
            quoted(vocabulary.texts[token]),
            Verdict(results.verdicts[token]).name,
            next(filter(None, flags), ""),
            "" if math.isnan(chance) else f"{chance:.0%}",
            quoted(replies[0]) if replies else "",
        )


def _fit(text: str, width: int) -> str:
    if cell_len(text) > width:
        return set_cell_size(text, width - 1) + "…"
    return set_cell_size(text, width)
