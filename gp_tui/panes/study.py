"""Pane 7: how failed and normal tokens differ inside the model."""

import asyncio
from typing import ClassVar

from textual import on, work
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import HorizontalGroup, VerticalScroll
from textual.content import Content
from textual.message import Message
from textual.widgets import Button

from glitchprober.engine.errors import InputError
from glitchprober.engine.escapes import printable
from glitchprober.engine.runs.studies import Study, read_study
from glitchprober.gp_tui import plots
from glitchprober.gp_tui.dialogs import error_dialog
from glitchprober.gp_tui.panes.pane import Pane
from glitchprober.gp_tui.text import phrases
from glitchprober.gp_tui.widgets.lines import MUTED, Lines, styled
from glitchprober.gp_tui.widgets.scatter import marked
from glitchprober.gp_tui.widgets.stage_bar import stage_bar
from glitchprober.profiles.model import save_profile

EMPTY = (
    "A study reads every layer for as many failed as normal tokens, and shows where the two "
    "differ: the Wasserstein distance is how far one group's values must move to match the "
    "other's. It suggests key layers, which the SVM and the activation repair work on."
)


class StudyPane(Pane):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("w", "save_profile", "Use layers", id="study.save-profile"),
        Binding("i", "save_images", "Save images", id="study.save-images"),
    ]

    class StudyAsked(Message):
        pass

    def __init__(self, id: str) -> None:
        super().__init__(id)
        self._study: Study | None = None

    def compose(self) -> ComposeResult:
        with HorizontalGroup(classes="controls"):
            yield Button("Study", "primary", id="begin", compact=True)
            yield Lines("reading")
        with VerticalScroll(id="plots", classes="box") as box:
            box.border_title = "Failed against normal tokens"
            yield Lines("sections")

    def take_focus(self) -> None:
        self.query_one("#plots" if self._study else "#begin").focus()

    @on(Button.Pressed)
    def _ask(self) -> None:
        self.post_message(self.StudyAsked())

    def on_resize(self) -> None:
        self._draw()

    def show_results(self) -> None:
        before, results = self._study, self.view.results
        self._study = read_study(results.run) if results else None
        self._draw()
        self.refresh_bindings()
        if self._study and not before and self.has_focus_within:
            self.take_focus()

    def show_progress(self) -> None:
        progress, lines = self.view.progress, []
        if self.view.is_running and progress.stage in ("load", "capture"):
            done, total = progress.stages.get(progress.stage, (0, 0))
            lines.append(stage_bar(progress.stage, done, total, True, self.size.width - 16))
        self.query_one("#reading", Lines).set(lines)

    def _draw(self) -> None:
        lines: list[Content | str] = [styled(EMPTY, MUTED)]
        if self._study:
            lines = [*plots.study_findings(self._study)]
            width = max(self.size.width - 6, 60)
            for title, rows in plots.study_sections(self._study, width).items():
                is_scatter = rows[-1] == plots.LEGEND
                lines += ["", styled(title, "bold")]
                lines += [*map(marked, rows[:-1]), rows[-1]] if is_scatter else rows
        self.query_one("#sections", Lines).set(lines)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return self._study is not None

    def action_save_profile(self) -> None:
        assert self._study
        try:
            path = save_profile(self._study.config, self._study.suggested_layers)
        except OSError as error:
            self.app.push_screen(error_dialog(f"{error.strerror}: {error.filename}."))
        else:
            self.notify(phrases.profile_saved(path), markup=False)

    @work(exclusive=True)
    async def action_save_images(self) -> None:
        study, results = self._study, self.view.results
        assert study and results

        def save() -> None:
            from glitchprober.gp_tui import figures

            figures.save(figures.of_study(study), results.run.figures)

        try:
            await asyncio.to_thread(save)
        except InputError as error:
            self.app.push_screen(error_dialog(str(error)))
        else:
            self.notify(printable(f"Saved in {results.run.figures}"), markup=False)
