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

from glitchprober.engine.commands.fix_request import FixRequest
from glitchprober.engine.escapes import unescaped
from glitchprober.engine.jobs.progress import Stage
from glitchprober.engine.runs.fixes import finished_fixes
from glitchprober.engine.settings import FixSettings, from_typed
from glitchprober.gp_tui.panes.with_settings import PaneWithSettings
from glitchprober.gp_tui.text import phrases
from glitchprober.gp_tui.text.scorecard import scorecard_lines
from glitchprober.gp_tui.widgets.lines import MUTED, Lines, styled
from glitchprober.gp_tui.widgets.stage_bar import stage_bar

STAGES: tuple[Stage, ...] = ("load", "write", "calibrate", "train", "repair", "score", "save")
EMPTY = (
    "A fix teaches each broken token to act as its spelling does, and keeps the new rows only if "
    "they do better on text that they were not trained on. Its scorecard appears here. Name a "
    "folder to get a model that loads without this tool."
)
FIELDS = {  # all optional
    "keep": "a file of your own text, to train on too",
    "from": "a related model, to copy the rows from",
    "as": "ID=TEXT, to give a token the meaning of a text",
}


class RepairPane(PaneWithSettings):
    KIND = FixSettings
    ALWAYS_SHOWN: ClassVar[set[str]] = {"method", "tokens"}

    @dataclass
    class FixAsked(Message):
        request: FixRequest

    def compose(self) -> ComposeResult:
        with HorizontalGroup(classes="controls"):
            yield Label("Save")
            yield Input(
                placeholder="a new folder or .gguf file (optional)", id="save", compact=True
            )
            yield Button("Fix", "primary", id="fix", compact=True)
            yield Button("Settings", id="settings", compact=True)
        for name, purpose in FIELDS.items():
            with HorizontalGroup(classes="controls"):
                yield Label(name.title())
                yield Input(placeholder=f"{purpose} (optional)", id=name, compact=True)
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
        typed = {field.id: field.value for field in self.query(Input) if field.value.strip()}
        request = FixRequest(
            from_typed(FixSettings, self.typed),
            keep=[Path(typed["keep"].strip())] if "keep" in typed else [],
            save=Path(typed["save"].strip()) if "save" in typed else None,
            reference=typed["from"].strip() if "from" in typed else None,
            meanings=[unescaped(typed["as"])] if "as" in typed else [],
        )
        self.take_focus()
        self.post_message(self.FixAsked(request))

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
