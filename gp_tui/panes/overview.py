"""Pane 0: what is wrong with the model, and one key to each next step."""

from functools import partial
from pathlib import Path
from typing import ClassVar

from textual import work
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.content import Content

from glitchprober.engine.commands.fix_request import FixRequest
from glitchprober.engine.errors import InputError
from glitchprober.engine.escapes import printable, quoted
from glitchprober.engine.records.diagnosis import Finding
from glitchprober.engine.runs.ban_list import ban_list
from glitchprober.engine.runs.fixes import finished_fixes
from glitchprober.engine.runs.results import Results
from glitchprober.engine.settings import FixSettings
from glitchprober.gp_tui import report
from glitchprober.gp_tui.dialogs import PathDialog, error_dialog
from glitchprober.gp_tui.panes.pane import Pane
from glitchprober.gp_tui.panes.repair import RepairPane
from glitchprober.gp_tui.text import overview, phrases
from glitchprober.gp_tui.text.summary import OLD_FORMAT
from glitchprober.gp_tui.widgets.lines import BAD, DOUBTFUL, GOOD, MUTED, Lines, styled
from glitchprober.gp_tui.widgets.stage_bar import stage_bar

EMPTY = "A scan's answer appears here: what is wrong, and what to do. Start one in pane 1."
MOODS = {"error": BAD, "warning": DOUBTFUL, "sound": GOOD, "unknown": "$text"}
CHAT_QUESTION = "What is the capital of France?"
STEPS = {
    "try": ("t", "try it"),
    "fix": ("f", "fix them"),
    "save": ("s", "fix and save"),
    "ban": ("b", "ban list"),
    "report": ("r", "report"),
}


class OverviewPane(Pane):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding(key, action, label, show=False, id=f"overview.{action}")
        for action, (key, label) in STEPS.items()
    ]

    def compose(self) -> ComposeResult:
        yield Lines("health")
        yield Lines("working")
        with VerticalScroll(id="answer", classes="box") as box:
            box.border_title = "Findings"
            yield Lines("findings")
        yield Lines("steps")

    def take_focus(self) -> None:
        self.query_one("#answer").focus()

    def show_results(self) -> None:
        results = self.view.results
        headline, body = self.query_one("#health", Lines), self.query_one("#findings", Lines)
        keys = [
            Content.assemble((f" {key} ", "bold reverse"), f" {label}")
            for action, (key, label) in STEPS.items()
            if self.check_action(action, ())
        ]
        self.query_one("#steps", Lines).set([Content("  ").join(keys)])
        if results:
            mood, sentence = overview.health(results)
            headline.set([styled(sentence, f"bold {MOODS[mood]}")])
            body.set(_findings(results))
        else:
            headline.set([])
            body.set([styled(EMPTY, MUTED)])

    def show_progress(self) -> None:
        box, progress, results = (
            self.query_one("#working", Lines),
            self.view.progress,
            self.view.results,
        )
        lines: list[Content | str] = []
        if self.view.is_running:
            done, total = progress.stages.get(progress.stage, (0, 0))
            lines.append(stage_bar(progress.stage, done, total, True, self.size.width - 4))
        elif results and (fixes := finished_fixes(results.run)):
            card = fixes[0][1]
            tried = len(card.patched) + len(card.left_alone)
            news = f"A fix repaired {len(card.patched):,} of {tried:,}; pane 6 has its scorecard."
            saved = f"Saved: {progress.saved}" if progress.saved else "s saves the model."
            lines.append(styled(printable(f"{news} {saved}"), GOOD))
        box.display = bool(lines)
        box.set(lines)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        results = self.view.results
        if not results or action == "report":
            return results is not None
        if action == "ban":
            return bool(results.broken.any())
        return results.has_weights and (action == "try" or bool(results.broken.any()))

    def action_try(self) -> None:
        """What the worst finding is about."""
        if not (results := self.view.results):
            return
        token, kinds = overview.token_to_try(results), [f.kind for f in results.findings]
        if {"never-stops", "stop-id-mismatch"}.intersection(kinds):
            self.post_message(self.TryAsked(CHAT_QUESTION))
        else:
            self.post_message(self.TryAsked("" if token is None else f"#{token}"))

    def action_fix(self) -> None:
        self.post_message(RepairPane.FixAsked(FixRequest(FixSettings())))

    @work(exclusive=True)
    async def action_save(self) -> None:
        if results := self.view.results:
            about = "The broken tokens are repaired first. The source model stays as it is."
            if path := await self._ask(
                "Save the fixed model", about, overview.place_to_save(results)
            ):
                self.post_message(RepairPane.FixAsked(FixRequest(FixSettings(), save=path)))

    @work(exclusive=True)
    async def action_ban(self) -> None:
        about = "Send it as logit_bias to llama.cpp, vLLM or SGLang, and they never write these."
        results = self.view.results
        if results and (
            path := await self._ask("Ban list", about, overview.free_name("ban", ".json"))
        ):
            data, left_out = ban_list(results, "logit-bias")
            more = f" It leaves out the last {left_out:,} ids." if left_out else ""
            self._write(partial(report.write_file, path, lambda file: file.write(data)), more)

    @work(exclusive=True)
    async def action_report(self) -> None:
        about, results = "One file to send to others: .html or .md.", self.view.results
        if results and (
            path := await self._ask("Report", about, overview.free_name("report", ".html"))
        ):
            self._write(partial(report.save, results, path))

    async def _ask(self, title: str, about: str, suggested: Path) -> Path | None:
        return await self.app.push_screen_wait(PathDialog(title, about, suggested))

    def _write(self, write: "partial[Path]", remark: str = "") -> None:
        try:
            self.notify(printable(f"Saved {write().absolute()}.{remark}"), markup=False)
        except InputError as error:
            self.app.push_screen(error_dialog(str(error)))


def _findings(results: Results) -> list[Content | str]:
    lines: list[Content | str] = []
    for finding in results.findings:
        lines += _broken(results) if finding.kind == "broken-tokens" else _finding(finding)
        lines.append("")
    lines.append(styled(phrases.tally(results.counts) + phrases.caveat(results.manifest), MUTED))
    if results.counts["fragile"]:
        lines.append(styled("A fragile token fails one probe, and needs nothing done.", MUTED))
    if not results.manifest.checkup:
        lines.append(styled(OLD_FORMAT, MUTED))
    return lines + [styled(printable(note), MUTED) for note in results.gaps]


def _finding(finding: Finding) -> list[Content]:
    label = f"{finding.severity.title()}: ", f"bold {MOODS[finding.severity]}"
    return [Content.assemble(label, printable(finding.message)), _advice(finding.advice)]


def _advice(text: str) -> Content:
    return Content.assemble(("What to do: ", "bold"), printable(text))


def _broken(results: Results) -> list[Content]:
    ids, lines = results.broken_ids, []
    for group in overview.by_cause(results, ids):
        title = f"{len(group.ids):,} {group.name}", f"bold {DOUBTFUL}"
        lines.append(Content.assemble(title, f": {group.meaning}."))
        examples = (quoted(results.vocabulary.texts[token]) for token in group.ids[:12])
        lines.append(Content(f"  {' '.join(examples)}").truncate(74, ellipsis=True))
    advice = "If your data can hold them, fix them and save the model, or ban them."
    if not results.has_weights:
        advice = "Ban them, or scan the weights themselves and fix them."
    return [
        *lines,
        Content.assemble(("By script: ", "bold"), overview.by_script(results, ids)),
        _advice(f"{advice} Pane 4 lists them all, and pane 8 checks a file."),
    ]
