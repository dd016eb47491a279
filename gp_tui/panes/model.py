"""Pane 1: choose a model or an earlier run, and watch the model load."""

import asyncio
from dataclasses import dataclass

from textual import on, work
from textual.app import ComposeResult
from textual.containers import Horizontal, HorizontalGroup, VerticalScroll
from textual.content import Content
from textual.message import Message
from textual.widgets import Button, Input, Label, OptionList
from textual.widgets.option_list import Option

from glitchprober.engine.escapes import printable
from glitchprober.engine.jobs.progress import Stage
from glitchprober.engine.model.source import models_at_hand
from glitchprober.engine.runs import catalog
from glitchprober.engine.runs.folder import Run
from glitchprober.engine.settings import Settings
from glitchprober.gp_tui.panes.with_settings import PaneWithSettings
from glitchprober.gp_tui.text import phrases
from glitchprober.gp_tui.widgets.lines import BAD, GOOD, MUTED, Lines, styled
from glitchprober.gp_tui.widgets.stage_bar import stage_bar

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LOADING_STAGES: tuple[Stage, ...] = ("find", "download", "load", "control")
WELCOME = (
    "A scan asks a model to repeat every token in its vocabulary, and lists those that it cannot. "
    "Press Enter to scan the model above, or Tab to another model or an earlier run. "
    "A scan that is stopped resumes where it was. Press ? for help."
)


class ModelPane(PaneWithSettings):
    KIND = Settings

    @dataclass
    class ScanAsked(Message):
        target: str
        typed: dict[str, object]

    @dataclass
    class RunChosen(Message):
        run: Run

    def __init__(self, id: str, model: str | None, typed: dict[str, object]) -> None:
        super().__init__(id, typed)
        self._model = model or DEFAULT_MODEL
        self._cached: list[str] = []
        self._runs: list[Run] = []

    def compose(self) -> ComposeResult:
        with HorizontalGroup(classes="controls"):
            yield Label("Model")
            yield Input(self._model, "a name, a folder or a GGUF file", id="name", compact=True)
            yield Button("Scan", "primary", id="scan", compact=True)
            yield Button("Settings", id="settings", compact=True)
        yield Lines("options", classes="hint")
        with Horizontal(id="lists"):
            for name, title in (("cached", "Models here"), ("runs", "Runs")):
                choices = OptionList(id=name, classes="box")
                choices.border_title = title
                yield choices
        with VerticalScroll(id="loading", classes="box") as box:
            box.border_title = "This scan"
            yield Lines("facts")

    def take_focus(self) -> None:
        self.query_one("#scan").focus()

    @on(Button.Pressed, "#scan")
    @on(Input.Submitted, "#name")
    def _ask_for_scan(self) -> None:
        self.take_focus()
        self.post_message(self.ScanAsked(self.query_one("#name", Input).value.strip(), self.typed))

    @on(OptionList.OptionSelected, "#cached")
    def _choose_model(self, event: OptionList.OptionSelected) -> None:
        self.query_one("#name", Input).value = self._cached[event.option_index]
        self.take_focus()

    @on(OptionList.OptionSelected, "#runs")
    def _choose_run(self, event: OptionList.OptionSelected) -> None:
        self.post_message(self.RunChosen(self._runs[event.option_index]))

    def show_results(self) -> None:
        self._fill_lists()

    @work(exclusive=True)
    async def _fill_lists(self) -> None:
        overviews, cached = await asyncio.to_thread(
            lambda: (list(map(catalog.overview, catalog.all_runs()[0])), models_at_hand())
        )
        self._runs, self._cached = [item.run for item in overviews], cached
        self._fill("#cached", [Content(printable(name)) for name in cached], "None yet")
        self._fill("#runs", list(map(_describe, overviews)), "None yet")

    def _fill(self, selector: str, prompts: list[Content], if_empty: str) -> None:
        choices = self.query_one(selector, OptionList)
        place = choices.highlighted or 0
        choices.set_options(prompts or [Option(if_empty, disabled=True)])
        choices.highlighted = min(place, len(prompts) - 1) if prompts else None

    def show_progress(self) -> None:
        facts, progress, results = (
            self.query_one("#facts", Lines),
            self.view.progress,
            self.view.results,
        )
        lines: list[Content | str] = []
        if self.view.is_running and progress.stage in LOADING_STAGES:
            done, total = progress.stages.get(progress.stage, (0, 0))
            lines.append(stage_bar(progress.stage, done, total, True, facts.size.width))
        if progress.error:
            lines.append(styled(printable(progress.error), BAD))
        if results:
            manifest = results.manifest
            path = f"{progress.forward or manifest.forward} path"
            lines.append(", ".join(filter(None, [printable(phrases.hardware(progress)), path])))
            verdicts = (
                styled(phrases.control(c), GOOD if c.fit else BAD) for c in manifest.controls
            )
            lines.append(Content("Control check, on common words: ") + Content(", ").join(verdicts))
        notes = dict.fromkeys([*progress.notes, *(results.manifest.notes if results else ())])
        lines += [styled(printable(note), MUTED) for note in notes]
        facts.set(lines or [WELCOME])


def _describe(item: catalog.Overview) -> Content:
    manifest = item.run.manifest
    failed = f"{item.counts['glitch']:,} glitch{phrases.caveat(manifest)}"
    return Content.assemble(
        (printable(manifest.model.rpartition("/")[2]), "bold"),
        f"  {item.state}\n",
        (f"  {failed} · {printable(phrases.origin(manifest))}", MUTED),
    )
