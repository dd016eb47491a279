import codecs
import sys
from pathlib import Path
from typing import Annotated

import typer

from engine.errors import InputError
from engine.runs import catalog
from engine.runs.export import WRITERS, Format
from engine.runs.folder import replacing
from engine.runs.results import Results
from gp_tui import phrases
from gp_tui.cli.options import RunArgument
from gp_tui.cli.output import say


def export(
    run: RunArgument,
    format_: Annotated[
        Format | None,
        typer.Option("--format", help="Default: by the file's ending, else jsonl."),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Default: standard output."),
    ] = None,
) -> None:
    """Write a run's results, one row for each token."""
    results = Results(catalog.find_run(run))
    write = WRITERS[format_ or ("csv" if output and output.suffix.lower() == ".csv" else "jsonl")]
    if results.state != "finished":
        say(f"{results.run.name} is {results.state}: {phrases.tally(results.counts)}.")
    if caveat := phrases.caveat(results.manifest):
        say(caveat.strip())
    if output is None or output == Path("-"):
        write(results, sys.stdout.buffer)
        return
    is_stream = output.exists() and not output.is_file()  # such as /dev/stdout or a named pipe
    try:
        with output.open("wb") if is_stream else replacing(output.resolve()) as file:
            if write is WRITERS["csv"]:  # without the mark, Excel reads a file as Windows-1252
                file.write(codecs.BOM_UTF8)
            write(results, file)
    except OSError as error:
        raise InputError(f"Cannot write {output}: {error.strerror}.") from error
