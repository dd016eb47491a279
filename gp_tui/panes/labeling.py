"""Pane 2: how far each stage is, and what the model has been answering."""

from textual.app import ComposeResult
from textual.content import Content

from glitchprober.engine.jobs.progress import Stage
from glitchprober.engine.records.vocabulary import Verdict
from glitchprober.engine.runs.results import Results
from glitchprober.gp_tui.panes.pane import Pane
from glitchprober.gp_tui.text import phrases
from glitchprober.gp_tui.widgets.evidence import exchange
from glitchprober.gp_tui.widgets.lines import MUTED, VERDICT_STYLES, Lines, bar, styled
from glitchprober.gp_tui.widgets.stage_bar import stage_bar

EMPTY = (
    "A scan first tests the tokens whose embeddings look worst, then labels a random sample to "
    "train the classifier, then screens all the rest. Start one in pane 1."
)


class LabelingPane(Pane):
    def compose(self) -> ComposeResult:
        yield Lines("stages", "Stages")
        yield Lines("balance", "Class balance", classes="clipped")
        yield Lines("latest", "Latest prompts and replies", classes="clipped")

    def on_resize(self) -> None:
        self.show_progress()

    def show_progress(self) -> None:
        box, results = self.query_one("#stages", Lines), self.view.results
        progress, width = self.view.progress, self.size.width - 4
        stages = _stored_stages(results) if results else {}
        if self.view.is_running:
            stages = {progress.stage: (0, 0)} | progress.stages | stages | progress.stages
        current = progress.stage if self.view.is_running else None
        lines = [
            stage_bar(stage, *stages[stage], stage == current, width)
            for stage in phrases.STAGE_NAMES
            if stage in stages and (stage == current or stage not in ("find", "download", "load"))
        ]
        if results and results.state == "finished":
            lines.append(styled(phrases.tally(results.counts), "bold"))
        box.set(lines or [EMPTY])
        box.border_subtitle = phrases.pace(progress) if current else None
        self.query_one("#balance", Lines).set(_balance(results, width) if results else [])
        self.query_one("#latest", Lines).set(
            exchange(results.manifest.probe, results.vocabulary.texts[x.id], x.reply, x.passed)
            for x in progress.recent
            if results
        )


def _stored_stages(results: Results) -> dict[Stage, tuple[int, int]]:
    stages: dict[Stage, tuple[int, int]] = dict(results.stages.items())
    if results.manifest.hook_points:
        stages["classify"] = (int(results.training is not None), 1)
    return stages


def _balance(results: Results, width: int) -> list[Content]:
    counts, lines = results.counts, []
    tested = max(int(results.tested.sum()), 1)
    for verdict in (Verdict.normal, Verdict.fragile, Verdict.glitch):
        share, style = counts[verdict.name] / tested, VERDICT_STYLES[verdict]
        lines.append(
            Content.assemble(
                (f"  {verdict.name:<18}", style),
                bar(share, max(width - 40, 8), style),
                (f" {counts[verdict.name]:,} ({share:.1%})", MUTED),
            )
        )
    return lines
