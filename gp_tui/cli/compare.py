from typing import Annotated

import typer

from glitchprober.engine.runs import catalog
from glitchprober.engine.runs.comparison import Comparison
from glitchprober.engine.runs.results import Results
from glitchprober.gp_tui.cli.options import Json, Tokens
from glitchprober.gp_tui.cli.output import ExitCode, print_json
from glitchprober.gp_tui.text.data import comparison_json, comparison_lines


def compare(
    first: Annotated[str, typer.Argument(metavar="RUN", help="The earlier run, or its model.")],
    second: Annotated[str, typer.Argument(metavar="RUN", help="The later one.")],
    tokens: Tokens = "broken",
    as_json: Json = False,
) -> None:
    """Show which tokens went bad or got well between two runs. Exits with 1 on new ones."""
    comparison = Comparison(*(Results(catalog.find_run(run)) for run in (first, second)))
    if as_json:
        print_json(comparison_json(comparison, tokens))
    else:
        typer.echo("\n".join(comparison_lines(comparison, tokens)))
    raise typer.Exit(ExitCode.FOUND if comparison.changes[tokens].new else ExitCode.DONE)
