"""Pane 8: check files for the run's tokens, compare it with another run, or write a report."""

import asyncio
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import cast, get_args

from textual import on, work
from textual.app import ComposeResult
from textual.containers import HorizontalGroup, VerticalScroll
from textual.widgets import Input, Label, Select
from textual.worker import Worker, get_current_worker

from glitchprober.engine.commands.run_lookup import find_run
from glitchprober.engine.errors import InputError
from glitchprober.engine.escapes import printable
from glitchprober.engine.runs.comparison import Comparison
from glitchprober.engine.runs.results import Results
from glitchprober.engine.settings import TokenGroup
from glitchprober.gp_tui import report
from glitchprober.gp_tui.dialogs import NO_RUN, Dialog, error_dialog
from glitchprober.gp_tui.panes.pane import Pane
from glitchprober.gp_tui.text import data as wording
from glitchprober.gp_tui.text.comparison import comparison_lines
from glitchprober.gp_tui.widgets.lines import MUTED, Lines, styled
from glitchprober.profiles.reading import typed_path

HITS_SHOWN = 200
FIELDS = {
    "check": ("Check", "a file or folder to search for the tokens"),
    "compare": ("Since", "an earlier run, or its model, to compare with"),
    "export": ("Write", "report.html, or .md, .csv or .jsonl"),
}
EMPTY = (
    "Fill in a field and press Enter. Check finds the open run's bad tokens in text, JSON, CSV or "
    "Parquet. Since lists the tokens that went bad or got well after another run. Write saves a "
    "report to show to others, or the results for a program."
)


class DataPane(Pane):
    def compose(self) -> ComposeResult:
        for name, (label, hint) in FIELDS.items():
            with HorizontalGroup(classes="controls"):
                yield Label(label)
                yield Input(placeholder=hint, id=name, compact=True)
                if name == "check":
                    groups = get_args(TokenGroup)
                    yield Select.from_values(
                        groups, value="broken", allow_blank=False, id="group", compact=True
                    )
        with VerticalScroll(id="outcome", classes="box") as box:
            box.border_title, box.border_subtitle = "Result", "Tab goes to the fields"
            yield Lines("found")

    def on_mount(self) -> None:
        self.query_one(Lines).set([styled(EMPTY, MUTED)])

    def take_focus(self) -> None:
        self.query_one("#outcome").focus()

    @on(Input.Submitted)
    @work(exclusive=True)
    async def _do(self, event: Input.Submitted) -> None:
        results, text, box = self.view.results, event.value.strip(), self.query_one(Lines)
        if not results or not text:
            self.app.push_screen(
                error_dialog(f"Name {event.input.placeholder}." if results else NO_RUN)
            )
            return
        group = cast(TokenGroup, self.query_one(Select).value)
        actions: dict[str | None, Callable[[], list[str]]] = {
            "check": partial(_check, results, text, group, get_current_worker()),
            "compare": partial(_compare, results, text, group),
            "export": lambda: [printable(f"Saved {report.save(results, Path(text)).absolute()}")],
        }
        if event.input.id == "export" and os.path.lexists(typed_path(text)):
            question = Dialog(
                "Replace it?", f"{text} exists.", {"cancel": "Keep", "yes": "Replace"}
            )
            if await self.app.push_screen_wait(question) != "yes":
                return
        box.set([styled("Working…", MUTED)])
        self.take_focus()
        try:
            box.set(await asyncio.to_thread(actions[event.input.id]))
        except (InputError, OSError) as error:
            box.set([styled(EMPTY, MUTED)])
            self.app.push_screen(error_dialog(str(error)))


def _check(results: Results, name: str, group: TokenGroup, worker: Worker[None]) -> list[str]:
    from glitchprober.engine.data.check import Check
    from glitchprober.engine.data.reading import Data

    check, lines = Check(results, group, allow_partial=True), list[str]()
    for hits in check.hits(Data([name])):
        lines += map(wording.hit_line, hits[: HITS_SHOWN - len(lines)])
        if worker.is_cancelled:
            return []
    if check.problems and not check.files:
        raise InputError(check.problems[0])
    if check.counts.total() > len(lines):
        lines.append(f"These are the first {len(lines)}. `glitchprober check` lists them all.")
    warnings = [printable(f"Not read: {problem}") for problem in check.problems[:HITS_SHOWN]]
    totals = wording.check_totals(check)
    return [*warnings, *totals[:HITS_SHOWN], "", *lines]


def _compare(results: Results, earlier: str, group: TokenGroup) -> list[str]:
    comparison = Comparison(Results(find_run(earlier)), Results(results.run), allow_partial=True)
    comparison.why_no_drift = "`glitchprober compare` looks for them, and they then show here too."
    return comparison_lines(comparison, group)
