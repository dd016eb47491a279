"""Pane 4: every token and its verdict, worst first."""

from typing import ClassVar

import numpy as np
from textual import on
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import HorizontalGroup
from textual.widgets import Input, Select

from glitchprober.gp_tui.panes.pane import Pane
from glitchprober.gp_tui.session import Session
from glitchprober.gp_tui.token_index import FILTERS, SORTS, TokenIndex
from glitchprober.gp_tui.widgets import evidence
from glitchprober.gp_tui.widgets.lines import Lines
from glitchprober.gp_tui.widgets.token_page import TokenPage
from glitchprober.gp_tui.widgets.token_table import TokenTable

EMPTY = (
    "Verdicts appear here as a scan finds them, worst first.",
    "glitch: fails the probe, and is broken.  fragile: fails it, but works elsewhere.",
    "A broken token has a cause, such as untrained. Press ? for all of them.",
)


class VocabularyPane(Pane):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("f", "cycle('filter')", "Filter", id="vocabulary.filter"),
        Binding("s", "cycle('sort')", "Sort", id="vocabulary.sort"),
        Binding("d", "details", "Why", id="vocabulary.details"),
        Binding("enter", "try", "Try", id="vocabulary.try"),
    ]

    def __init__(self, id: str, session: Session) -> None:
        super().__init__(id)
        self._session = session
        self._index: TokenIndex | None = None

    def compose(self) -> ComposeResult:
        with HorizontalGroup(classes="controls"):
            yield Input(placeholder="/ searches text or id", id="search", compact=True)
            yield Select.from_values(FILTERS, allow_blank=False, id="filter", compact=True)
            yield Select.from_values(SORTS, allow_blank=False, id="sort", compact=True)
            yield Lines("count")
        yield TokenTable()
        yield Lines("detail", "Token", classes="clipped")

    @on(Input.Submitted)
    def take_focus(self) -> None:
        self.query_one(TokenTable).focus()

    def show_results(self) -> None:
        is_same_run, self._index = self._index is self.view.index, self.view.index
        self._select(keep_place=is_same_run)

    @on(Input.Changed)
    @on(Select.Changed)
    def _choice_changed(self) -> None:
        self._select(keep_place=False)

    def _select(self, keep_place: bool) -> None:
        ids = np.empty(0, dtype=np.int64)
        if self._index:
            choices = (str(self.query_one(name, Select).value) for name in ("#filter", "#sort"))
            ids = self._index.select(self.query_one(Input).value, *choices)
        self.query_one(TokenTable).show(self.view.results, ids, keep_place)
        self.query_one("#count", Lines).set([f"{len(ids):,} shown"])

    @on(TokenTable.Moved)
    def _show_token(self) -> None:
        token, detail = self.query_one(TokenTable).token, self.query_one("#detail", Lines)
        if not self.view.results:
            detail.set(EMPTY)
        elif token is None:
            detail.set(["No token matches this search and filter."])
        else:
            detail.set(evidence.brief(self.view.results, token))

    def action_cycle(self, name: str) -> None:
        select, choices = (
            self.query_one(f"#{name}", Select),
            [*(SORTS if name == "sort" else FILTERS)],
        )
        select.value = choices[(choices.index(str(select.value)) + 1) % len(choices)]

    def action_try(self) -> None:
        if (token := self.query_one(TokenTable).token) is not None:
            self.post_message(self.TryAsked(f"#{token}"))

    def action_details(self) -> None:
        token = self.query_one(TokenTable).token
        if self.view.results and token is not None:
            self.app.push_screen(TokenPage(self._session, self.view.results, token))
