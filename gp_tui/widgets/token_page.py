"""A token's page: its verdict in words, and the evidence."""

from typing import ClassVar

from textual.binding import Binding, BindingType
from textual.content import Content
from textual.widgets import Static

from glitchprober.engine.escapes import printable
from glitchprober.engine.jobs.job import Job
from glitchprober.engine.records.diagnosis import Likeness
from glitchprober.engine.runs.results import Results
from glitchprober.gp_tui.dialogs import Page
from glitchprober.gp_tui.session import Session
from glitchprober.gp_tui.text.token_page import stored_likeness
from glitchprober.gp_tui.widgets import evidence

POLL_SECONDS = 0.2
OFFER = "n loads the model, to find its spelling and its nearest neighbours."


class TokenPage(Page):
    """A scan stores the spelling and the neighbours of broken tokens. Others need the model."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("n", "look_closer", "Neighbours", id="token.neighbours")
    ]

    def __init__(self, session: Session, results: Results, token: int) -> None:
        self._session, self._results, self._token = session, results, token
        stored = stored_likeness(results, token)
        self._found: list[Likeness] = [stored] if stored else []
        self._job: Job | None = None
        super().__init__("Token", self._contents())

    def on_mount(self) -> None:
        self._timer = self.set_interval(POLL_SECONDS, self._draw, pause=True)
        if self._session.has_model_of(self._results):
            self.action_look_closer()

    def action_look_closer(self) -> None:
        if self._results.has_weights and not (self._found or self._job):
            self._job = self._session.look_closer(self._results, self._token, self._found)
            self._timer.resume()

    def _draw(self) -> None:
        if self._job and self._job.snapshot.state != "running":
            self._timer.pause()
        self.query_one(Static).update(Content("\n").join(self._contents()))

    def _contents(self) -> list[Content]:
        remark = ""
        if self._results.has_weights and not self._found:
            remark = printable(self._job.snapshot.error or "Looking…") if self._job else OFFER
        return evidence.full(self._results, self._token, next(iter(self._found), None), remark)
