from functools import partial
from typing import Annotated

import typer

from glitchprober.engine.commands.run_lookup import find_run
from glitchprober.engine.runs.comparison import Comparison
from glitchprober.engine.runs.results import Results
from glitchprober.engine.settings import EXECUTION_SETTINGS, Settings
from glitchprober.gp_tui.cli.driving import value_of
from glitchprober.gp_tui.cli.options import (
    Allow,
    AllowPartial,
    Json,
    ReportFile,
    Tokens,
    with_settings,
)
from glitchprober.gp_tui.cli.output import ExitCode, print_json
from glitchprober.gp_tui.report import contents, require_report_name, save_report
from glitchprober.gp_tui.text.comparison import comparison_json, comparison_lines


@with_settings(Settings, EXECUTION_SETTINGS - {"gpus", "batch_size"})
def compare(
    first: Annotated[str, typer.Argument(metavar="RUN", help="The earlier run, or its model.")],
    second: Annotated[str, typer.Argument(metavar="RUN", help="The later one.")],
    typed: dict[str, object],
    tokens: Tokens = "broken",
    allow: Allow = None,
    allow_partial: AllowPartial = False,
    runs_only: Annotated[
        bool, typer.Option("--runs-only", help="Load no weights, and so look for no drift.")
    ] = False,
    output: ReportFile = None,
    as_json: Json = False,
) -> None:
    """Show what went bad or got well between two models. Exits with 1 if anything went bad."""
    from glitchprober.engine.commands.compare import add_drift

    require_report_name(output)
    results = [Results(find_run(run)) for run in (first, second)]
    comparison = Comparison(results[0], results[1], allow or [], allow_partial)
    if not runs_only:
        value_of(partial(add_drift, comparison, typed, (None, None)))
    has_worsened = comparison.has_worsened(tokens)
    if output:
        save_report(contents.of_comparison(comparison, tokens), output)
    if as_json:
        print_json(comparison_json(comparison, tokens))
    else:
        typer.echo("\n".join(comparison_lines(comparison, tokens)))
    raise typer.Exit(ExitCode.FOUND if has_worsened else ExitCode.DONE)
