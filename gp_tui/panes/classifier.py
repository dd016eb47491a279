"""Pane 3: how well the SVM tells failing tokens from their activations."""

from textual.app import ComposeResult
from textual.containers import Horizontal, Vertical
from textual.content import Content
from textual.widgets import Sparkline, Static

from glitchprober.engine.escapes import printable
from glitchprober.engine.runs.metrics import Confusion
from glitchprober.engine.runs.results import ClassifierFit, Results
from glitchprober.gp_tui.panes.pane import Pane
from glitchprober.gp_tui.text import phrases
from glitchprober.gp_tui.widgets.lines import MUTED, Lines, styled
from glitchprober.gp_tui.widgets.scatter import Scatter

PURPOSE = "The paper's shortcut: it guesses which tokens fail. Tests give the verdicts."
EXPLANATION = (
    "An SVM learns from the sample which activations go with a failure. Recall is the share of "
    "failing tokens that it flags; precision is the share of flagged tokens that do fail."
)


class ClassifierPane(Pane):
    def compose(self) -> ComposeResult:
        yield Static(PURPOSE, id="purpose")
        yield Lines("metrics", "SVM")
        with Horizontal(id="figures"):
            with Vertical(id="numbers"):
                yield Lines("confusion", "Confusion matrix")
                with Vertical(id="variance", classes="box") as box:
                    box.border_title = "Explained variance"
                    yield Lines("explained")
                    yield Sparkline()
            plot = Scatter("scatter")
            plot.border_title = "The sample, on the first two components"
            yield plot

    def show_results(self) -> None:
        results = self.view.results
        training = results.training if results else None
        self.query_one("#figures").display = training is not None
        metrics = self.query_one("#metrics", Lines)
        if results and results.scores:
            metrics.set(_table(results))
        else:
            metrics.set([_why_none(results), "", styled(EXPLANATION, MUTED)])
        if results and training:
            self._show_confusion(results)
            self._show_pca(results, training)

    def _show_confusion(self, results: Results) -> None:
        box, name = self.query_one("#confusion", Lines), next(iter(results.scores), None)
        held_out = results.held_out(name) if name else None
        cells = held_out or (results.cross_validated(name) if name else None)
        box.display = cells is not None
        if cells:
            box.border_subtitle = "outside the sample" if held_out else "cross-validated"
            box.set(
                [
                    styled(f"{'':<7}{'flagged':>9}{'cleared':>9}", MUTED),
                    f"{'failed':<7}{cells.true_positive:>9,}{cells.false_negative:>9,}",
                    f"{'passed':<7}{cells.false_positive:>9,}{cells.true_negative:>9,}",
                ]
            )

    def _show_pca(self, results: Results, training: ClassifierFit) -> None:
        total = f"{training.explained.sum():.1%} in {len(training.explained)} components"
        self.query_one("#explained", Lines).set(
            [total, f"{training.explained[0]:.1%} in the first"]
        )
        self.query_one(Sparkline).data = training.explained.tolist()
        self.query_one(Scatter).plot(training.plane, results.failed[training.ids])


def _table(results: Results) -> list[Content | str]:
    def cells(confusion: Confusion | None) -> str:
        shares = (confusion.precision, confusion.recall, confusion.f1) if confusion else ()
        return f"{''.join(f'{phrases.percent(share):>8}' for share in shares) or '–':>24}"

    columns = f"{'precis.':>8}{'recall':>8}{'F1':>8}"
    lines: list[Content | str] = [
        styled(f"{'':<22}{'cross-validated':>24}  {'true (outside sample)':>24}", "bold"),
        styled(f"{'features':<22}{columns}  {columns}", MUTED),
    ]
    for name in results.scores:
        figures = f"{cells(results.cross_validated(name))}  {cells(results.held_out(name))}"
        lines.append(f"{phrases.FEATURE_SET_NAMES[name]:<22}{figures}")
    if not results.held_out(next(iter(results.scores))):
        lines.append(styled("The true figures need every token tested.", MUTED))
    return lines


def _why_none(results: Results | None) -> str:
    if results is None:
        return "No run is open. Start a scan in pane 1."
    if results.no_classifier:
        return f"No classifier: {printable(results.no_classifier)}."
    if not results.manifest.hook_points:
        return "This run has no classifier: it tests every token directly."
    return "The classifier is fitted once the sample is labelled."
