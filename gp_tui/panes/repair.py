"""Pane 6: repair the run's tokens, read the scorecard, and save the model."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from textual import on
from textual.app import ComposeResult
from textual.containers import HorizontalGroup, VerticalScroll
from textual.content import Content
from textual.message import Message
from textual.widgets import Button, Input, Label

from engine.progress import Stage
from engine.runs.fixes import finished_fixes
from engine.settings import FixSettings, from_typed
from gp_tui import phrases
from gp_tui.panes.with_settings import PaneWithSettings
from gp_tui.scorecard import scorecard_lines
from gp_tui.widgets.lines import MUTED, Lines, styled
from gp_tui.widgets.stage_bar import stage_bar

STAGES: tuple[Stage, ...] = ("load", "write", "calibrate", "train", "repair", "score", "save")
EMPTY = (
    "A fix gives each glitch token a new embedding, and keeps it only if ordinary text is "
    "unharmed. Its scorecard appears here: pass rates on probes that it never trained on, and the "
    "loss on text that it never saw. Name a folder to get a model that loads without this tool."
)


class RepairPane(PaneWithSettings):
    KIND = FixSettings
    ALWAYS_SHOWN: ClassVar[set[str]] = {"method", "tokens"}

    @dataclass
    class FixAsked(Message):
        settings: FixSettings
        keep: list[Path]
        save: Path | None

    def compose(self) -> ComposeResult:
        with HorizontalGroup(classes="controls"):
            yield Label("Save")
            yield Input(
                placeholder="a new folder for the model (optional)", id="save", compact=True
            )
            yield Button("Fix", "primary", id="fix", compact=True)
            yield Button("Settings", id="settings", compact=True)
        with HorizontalGroup(classes="controls"):
            yield Label("Keep")
            yield Input(
                placeholder="a text file to leave unharmed (optional)", id="keep", compact=True
            )
        yield Lines("options", classes="hint")
        yield Lines("fixing", "Progress")
        with VerticalScroll(id="cards", classes="box") as box:
            box.border_title = "Scorecards"
            yield Lines("scorecards")

    def take_focus(self) -> None:
        self.query_one("#fix").focus()

    @on(Button.Pressed, "#fix")
    @on(Input.Submitted)
    def _ask_for_fix(self) -> None:
        keep, save = (self.query_one(name, Input).value.strip() for name in ("#keep", "#save"))
        self.take_focus()
        self.post_message(
            self.FixAsked(
                from_typed(FixSettings, self.typed),
                [Path(keep)] if keep else [],
                Path(save) if save else None,
            )
        )

    def show_results(self) -> None:
        lines: list[Content | str] = []
        if results := self.view.results:
            for _, card in finished_fixes(results.run):
                title, *rest = scorecard_lines(card, results.vocabulary.texts)
                lines += [styled(title + phrases.caveat(results.manifest), "bold"), *rest, ""]
        self.query_one("#scorecards", Lines).set(lines or [styled(EMPTY, MUTED)])

    def show_progress(self) -> None:
        box, progress = self.query_one("#fixing", Lines), self.view.progress
        box.display = self.view.is_running and progress.fix is not None
        box.border_subtitle = phrases.pace(progress)
        box.set(
            stage_bar(stage, *progress.stages[stage], stage == progress.stage, self.size.width - 4)
            for stage in STAGES
            if stage in progress.stages
        )
