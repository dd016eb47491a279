import sys
from pathlib import Path
from typing import Annotated

import typer

from glitchprober.engine.commands.run_lookup import find_run
from glitchprober.engine.runs.results import Results
from glitchprober.gp_tui import report
from glitchprober.gp_tui.cli.options import RunArgument
from glitchprober.gp_tui.cli.output import say
from glitchprober.gp_tui.text import phrases


def export(
    run: RunArgument,
    format_: Annotated[
        report.Format | None,
        typer.Option("--format", help="Default: by the file's ending, else jsonl."),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Default: standard output."),
    ] = None,
) -> None:
    """Write a run's results: a row for each token (jsonl, csv), or a report (md, html)."""
    results = Results(find_run(run))
    if results.state != "finished":
        say(f"{results.run.name} is {results.state}: {phrases.tally(results.counts)}.")
    if caveat := phrases.caveat(results.manifest):
        say(caveat.strip())
    if output is None or output == Path("-"):
        report.WRITERS[format_ or "jsonl"](results, sys.stdout.buffer)
    else:
        report.save(results, output, format_)
