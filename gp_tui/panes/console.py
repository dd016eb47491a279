"""Pane 5: type a token, and see the original and the fixed model answer side by side."""

from typing import ClassVar, get_args

from textual import on
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import HorizontalGroup
from textual.content import Content
from textual.widgets import Input, Select

from glitchprober.engine.escapes import unescaped
from glitchprober.engine.jobs.job import Job
from glitchprober.engine.records.console import Answer
from glitchprober.engine.settings import MethodName
from glitchprober.gp_tui.dialogs import error_dialog
from glitchprober.gp_tui.panes.pane import Pane
from glitchprober.gp_tui.session import Session
from glitchprober.gp_tui.text.console import answer_lines
from glitchprober.gp_tui.widgets.lines import MUTED, Lines, styled
from glitchprober.gp_tui.widgets.side_by_side import SideBySide
from glitchprober.gp_tui.widgets.stage_bar import stage_bar
from glitchprober.gp_tui.widgets.token_input import TokenInput, read_entry
from glitchprober.profiles.probe import CONFIRMATION_PROBES, MAIN_PROBES

STREAM_SECONDS = 0.1
SCANS_PROBE, OWN_PROMPT, OWN_CHAT = "the scan's probe", "own prompt", "own chat prompt"
EMPTY = (
    "Type anything. A token or #id is put to the probes, and a sentence gets a reply.",
    "A broken token is repaired on the spot. ▸ marks where the two sides first differ.",
    r"Spaces count. Write \n or \x1b for control characters, \\ for a backslash.",
    "→ completes, ↑ and ↓ go through the history, Esc leaves the field.",
)


class ConsolePane(Pane):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "leave", "Leave field", id="console.leave"),
    ]

    def __init__(self, id: str, session: Session) -> None:
        super().__init__(id)
        self._session = session
        self._job: Job | None = None
        self._answers: list[Answer] = []  # that job's, as it has grown

    def compose(self) -> ComposeResult:
        probes = (SCANS_PROBE, OWN_PROMPT, OWN_CHAT, *MAIN_PROBES, *CONFIRMATION_PROBES)
        with HorizontalGroup(classes="controls"):
            yield TokenInput("entry")
            yield Select.from_values(
                get_args(MethodName), allow_blank=False, id="method", compact=True
            )
            yield Select.from_values(probes, allow_blank=False, id="probe", compact=True)
        with HorizontalGroup(id="own", classes="controls"):
            yield Input('What does "{token}" mean?', id="prompt", compact=True)
        yield Lines("about", "Token")
        yield SideBySide()

    def on_mount(self) -> None:
        self._timer = self.set_interval(STREAM_SECONDS, self._draw, pause=True)

    def take_focus(self) -> None:
        self.query_one(TokenInput).focus()

    def action_leave(self) -> None:
        self.screen.set_focus(None)

    def show_results(self) -> None:
        entry = self.query_one(TokenInput)
        if entry.results is not self.view.results:
            entry.results, self._job = self.view.results, None
        self._draw()

    @on(Select.Changed, "#probe")
    def _show_prompt(self, event: Select.Changed) -> None:
        self.query_one("#own").display = event.value in (OWN_PROMPT, OWN_CHAT)

    @on(Input.Submitted)
    def _submit(self) -> None:
        self.ask(self.query_one(TokenInput).value)

    def ask(self, entry: str) -> None:
        if not entry or not self.view.results:
            return
        self.query_one(TokenInput).remember(entry)
        probe = str(self.query_one("#probe", Select).value)
        is_own = probe in (OWN_PROMPT, OWN_CHAT)
        question = read_entry(entry).model_copy(
            update={
                "method": self.query_one("#method", Select).value,
                "probe": None if is_own or probe == SCANS_PROBE else probe,
                "prompt": unescaped(self.query_one("#prompt", Input).value) if is_own else None,
                "chat": probe == OWN_CHAT,
            }
        )
        self._answers = []
        self._job = self._session.ask(self.view.results, question, self._answers)
        self._timer.resume()
        self._draw()

    def _draw(self) -> None:
        about, results = self.query_one("#about", Lines), self.view.results
        progress = self._job.snapshot if self._job else None
        answer = self._answers[-1] if progress and self._answers else None
        lines: list[Content | str] = []
        if results and answer:
            lines += answer_lines(answer, results)
        if progress and progress.state == "running":
            done, total = progress.stages.get(progress.stage, (0, 0))
            if not 0 < total <= done:
                lines.append(stage_bar(progress.stage, done, total, True, about.size.width))
        else:
            self._timer.pause()
            if answer and answer.patched:
                lines.append(styled("To fix them all and save the model: Esc, 0, s.", MUTED))
        if progress and progress.error:
            self._job = None
            self.app.push_screen(error_dialog(progress.error))
        hints = (
            EMPTY if results else ("Open a run or start a scan in pane 1, then try tokens here.",)
        )
        about.set(lines or [styled(hint, MUTED) for hint in hints])
        self.query_one(SideBySide).show(answer)
