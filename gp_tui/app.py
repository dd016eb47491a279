"""The app: panes over one session. It polls the engine, so a slow terminal never holds it up."""

import asyncio
from collections.abc import Callable, Iterator
from functools import partial
from typing import ClassVar, Literal

from textual import events, on, work
from textual.app import ComposeResult, SystemCommand
from textual.binding import Binding, BindingType
from textual.containers import VerticalGroup
from textual.content import Content
from textual.screen import Screen
from textual.widgets import ContentSwitcher, Footer, Input, Tab, Tabs

from glitchprober.engine.errors import InputError
from glitchprober.engine.escapes import printable
from glitchprober.engine.runs import catalog
from glitchprober.engine.runs.folder import Run
from glitchprober.gp_tui.dialogs import NO_RUN, Dialog, Page, error_dialog
from glitchprober.gp_tui.help import help_lines
from glitchprober.gp_tui.key_order import OrderlyApp
from glitchprober.gp_tui.panes.classifier import ClassifierPane
from glitchprober.gp_tui.panes.console import ConsolePane
from glitchprober.gp_tui.panes.data import DataPane
from glitchprober.gp_tui.panes.labeling import LabelingPane
from glitchprober.gp_tui.panes.model import ModelPane
from glitchprober.gp_tui.panes.overview import OverviewPane
from glitchprober.gp_tui.panes.pane import Pane
from glitchprober.gp_tui.panes.repair import RepairPane
from glitchprober.gp_tui.panes.study import StudyPane
from glitchprober.gp_tui.panes.vocabulary import VocabularyPane
from glitchprober.gp_tui.session import Request, Session
from glitchprober.gp_tui.text.overview import health
from glitchprober.gp_tui.text.summary import finding_lines
from glitchprober.gp_tui.view import View
from glitchprober.gp_tui.widgets.status_line import StatusLine

POLL_SECONDS = 0.5  # faster would slow the engine, with which it shares the interpreter
PANES = {  # short enough for 80 columns
    "overview": ("Overview", "What is wrong, and what to do"),
    "model": ("Model", "Choose a model or an earlier run"),
    "labeling": ("Labeling", "Progress, and the latest prompts and replies"),
    "classifier": ("SVM", "How well activations predict a failure"),
    "vocabulary": ("Vocabulary", "Every token and its verdict"),
    "console": ("Console", "Try a token on the original and the fixed model"),
    "repair": ("Fix", "Fix the run's tokens and save the model"),
    "study": ("Study", "Where in the model failed tokens differ"),
    "data": ("Data", "Check files, compare runs, write a report"),
}
COMMANDS = {
    "search": "Find a token by its text or id",
    "pause": "Stop the job, and keep its work",
    "continue": "Go on with the unfinished job",
    "unload": "Free the model's memory",
    "help": "Keys, verdicts and terms",
}

# What becomes of a job that is running when the app closes.
Parting = Literal["stop", "detach", "carry on"]


class GlitchProberApp(OrderlyApp[Parting]):
    TITLE = "GlitchProber"
    AUTO_FOCUS = "#scan, Button, .page"
    CSS_PATH = "app.tcss"
    BINDINGS: ClassVar[list[BindingType]] = [
        *(
            Binding(str(number), f"pane('{name}')", PANES[name][0], show=False, id=f"pane.{name}")
            for number, name in enumerate(PANES)
        ),
        Binding("slash", "search", "Search", id="app.search"),
        Binding("p", "pause", "Pause", id="app.pause"),
        Binding("p", "continue", "Continue", id="app.continue"),
        Binding("u", "unload", "Unload the model", show=False, id="app.unload"),
        Binding("question_mark", "help", "Help", id="app.help"),
        Binding("q,ctrl+c", "quit", "Quit", id="app.quit"),
        Binding("escape", "leave_field", "Leave field", show=False, id="app.leave-field"),
    ]

    def __init__(self, session: Session, request: Request) -> None:
        super().__init__()
        self.animation_level = "none"  # each frame of one would cross the SSH link
        self.session, self._request = session, request
        self.view = View()
        self._changed = asyncio.Event()
        self._awaits_verdicts = False  # and then shows them, unless the user has chosen a pane
        self._tabs = Tabs(
            *(
                Tab(Content.assemble((f"{number} ", "$text-accent"), PANES[name][0]), id=name)
                for number, name in enumerate(PANES)
            ),
            active="model",
        )
        self._tabs.can_focus = False
        self._status = StatusLine("status")
        self._panes = ContentSwitcher(
            OverviewPane("overview"),
            ModelPane("model", request.target, request.typed),
            LabelingPane("labeling"),
            ClassifierPane("classifier"),
            VocabularyPane("vocabulary", session),
            ConsolePane("console", session),
            RepairPane("repair"),
            StudyPane("study"),
            DataPane("data"),
            initial="model",
        )

    def compose(self) -> ComposeResult:
        yield self._tabs
        yield self._panes
        with VerticalGroup(id="bottom"):
            yield self._status
            yield Footer(compact=True)

    def get_system_commands(self, screen: Screen[object]) -> Iterator[SystemCommand]:
        for name, (title, purpose) in PANES.items():
            yield SystemCommand(title, purpose, partial(self.action_pane, name))
        for action, purpose in COMMANDS.items():
            if self.check_action(action, ()):
                yield SystemCommand(action.title(), purpose, getattr(self, f"action_{action}"))
        yield from (c for c in super().get_system_commands(screen) if c.title in ("Theme", "Quit"))

    def on_descendant_focus(self, event: events.DescendantFocus) -> None:
        if isinstance(event.widget, Input):
            event.widget.cursor_blink = False  # each blink would cross the SSH link

    def on_mount(self) -> None:
        request = self._request
        run = catalog.named_run(request.target)
        if run and request.command == "open" and run.pending_fix.exists() and not run.is_locked():
            self._open(run, request)  # the user may only want to look
        elif request.target:
            self._begin(partial(self.session.start, request))
        self._poll()

    @property
    def pane(self) -> Pane:
        return self._panes.get_child_by_id(self._panes.current or "model", Pane)

    @work
    async def _poll(self) -> None:
        """Looks twice a second while a job runs, and not at all while none does."""
        while True:
            self._changed.clear()
            try:
                view = await asyncio.to_thread(self.session.look)
            except (InputError, OSError) as error:
                self.session.forget()
                self.push_screen(error_dialog(str(error)))
                view = View()
            if self._changed.is_set():
                continue  # that view is of the job before
            self._show(view)
            await (asyncio.sleep(POLL_SECONDS) if view.is_running else self._changed.wait())

    def _show(self, view: View) -> None:
        before, self.view = self.view, view
        if self._awaits_verdicts and view.results:
            self.action_pane("overview")
        self._status.show(view)
        self.pane.show(view)
        if before.is_running != view.is_running or before.results is not view.results:
            self.refresh_bindings()
        if not view.is_running and view.results and view.results.state == "running":
            self._begin(partial(self.session.open, view.results.run))  # another process's fix
        if not view.is_running and (ended := self.session.take_ending()):
            if ended.error:
                self.push_screen(error_dialog(ended.error, finding_lines(ended.findings)))
            elif ended.fix and ended.state == "finished":
                news = f"Saved {ended.saved}" if ended.saved else "The scorecard is in pane 6."
                self.notify(printable(news), title="Fix finished", markup=False)
            elif "capture" in ended.stages and ended.state == "finished":
                self.notify("The plots are in pane 7.", title="Study finished")
            elif view.results and ended.state == "finished" and self.pane.id != "overview":
                news = f"{health(view.results).sentence} Pane 0 says what to do."
                self.notify(news, title="Scan finished", timeout=8, markup=False)

    @work(group="switch", exclusive=True)
    async def _begin(self, action: Callable[[], None]) -> None:
        """Starts or opens something, once the job before it has ended."""
        if self.session.is_working:
            question = "A job is running. It keeps its finished work, and can be resumed."
            buttons = {"cancel": "Let it run", "stop": "Stop it"}
            if await self._ask("Stop this job?", question, buttons) != "stop":
                return
        self.session.stop()
        while self.session.is_busy:
            await asyncio.sleep(0.05)
        action()
        self._awaits_verdicts = self.pane.id == "model"
        self._changed.set()

    async def _ask(self, title: str, message: str, buttons: dict[str, str]) -> str:
        return await self.push_screen_wait(Dialog(title, message, buttons))

    @on(ModelPane.ScanAsked)
    def _scan(self, event: ModelPane.ScanAsked) -> None:
        self._begin(partial(self.session.start, Request(event.target, event.typed)))

    @on(ModelPane.RunChosen)
    def _choose_run(self, event: ModelPane.RunChosen) -> None:
        self._open(event.run, Request(str(event.run.path)))

    @work
    async def _open(self, run: Run, resumption: Request) -> None:
        answer = "open"
        if self.session.run and self.session.run.path == run.path and self.session.is_busy:
            self.action_pane("overview")
            return
        if run.exists() and catalog.overview(run).state in ("interrupted", "failed"):
            buttons = {"resume": "Resume", "open": "Only open", "cancel": "Cancel"}
            answer = await self._ask("Unfinished run", f"{run.name} has work left.", buttons)
        if answer == "resume":
            self._begin(partial(self.session.start, resumption))
        elif answer == "open":
            self._begin(partial(self.session.open, run))

    @on(Pane.TryAsked)
    def _try(self, event: Pane.TryAsked) -> None:
        self.action_pane("console")
        self._panes.query_one(ConsolePane).ask(event.entry)

    @on(RepairPane.FixAsked)
    def _fix(self, event: RepairPane.FixAsked) -> None:
        self._begin_on_run(lambda run: self.session.fix(run, event.request))

    @on(StudyPane.StudyAsked)
    def _study(self) -> None:
        self._begin_on_run(self.session.study)

    def _begin_on_run(self, action: Callable[[Run], None]) -> None:
        if results := self.view.results:
            self._begin(partial(action, results.run))
        else:
            self.push_screen(error_dialog(NO_RUN))

    @on(Tabs.TabActivated)
    def _switch_pane(self, event: Tabs.TabActivated) -> None:
        if event.tab.id == self._tabs.active:
            self._bring_forward(event.tab.id)

    def _bring_forward(self, name: str) -> None:
        if name != self._panes.current:
            self._panes.current, self._awaits_verdicts = name, False
        self.pane.show(self.view)
        if not self.pane.has_focus_within:
            self.pane.take_focus()

    def action_pane(self, name: str) -> None:
        self._tabs.active = name
        self._bring_forward(name)

    def action_search(self) -> None:
        self.action_pane("vocabulary")
        self.pane.query_one("#search").focus()

    def action_leave_field(self) -> None:
        if self.focused:
            self.pane.take_focus()

    def action_help(self) -> None:
        self.push_screen(Page("Help", help_lines()))

    def action_pause(self) -> None:
        self.session.pause()

    def action_unload(self) -> None:
        if self.session.is_working:
            self.notify("The job needs the model. Pause it first, with p.", severity="warning")
        else:
            self.session.unload()
            self.notify("The model is unloaded. It loads again when it is needed.")

    def action_continue(self) -> None:
        self._begin(partial(self.session.start, self.session.continuation()))

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action == "pause":
            return self.view.is_running
        if action == "continue":
            results = self.view.results
            return not self.view.is_running and results is not None and results.state != "finished"
        return True

    async def action_quit(self) -> None:
        if not self.session.is_working:
            self.exit("stop")
        elif not self.screen.has_class("quitting"):
            buttons = {"detach": "Keep it running", "stop": "Stop it", "cancel": "Cancel"}
            message = "A job is running. It can go on in the background, or stop and resume later."
            self.push_screen(Dialog("Quit", message, buttons, classes="quitting"), self._part)

    def _part(self, answer: str | None) -> None:
        if answer in ("detach", "stop"):
            self.exit("detach" if answer == "detach" else "stop")
