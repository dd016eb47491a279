import sys
from pathlib import Path
from typing import Annotated

import typer

from glitchprober.engine.commands.run_lookup import find_run
from glitchprober.engine.errors import InputError
from glitchprober.engine.runs.ban_list import ban_list
from glitchprober.engine.runs.results import Results
from glitchprober.engine.settings import TokenGroup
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
    tokens: Annotated[TokenGroup, typer.Option(help="For a ban list: which tokens.")] = "broken",
    limit: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=1, help="The most ids in a ban list. Default for logit-bias: 1,024."
        ),
    ] = None,
) -> None:
    """Write a row for each token (jsonl, csv), a report (md, html) or a ban list."""
    results = Results(find_run(run))
    if results.state != "finished":
        say(f"{results.run.name} is {results.state}: {phrases.tally(results.counts)}.")
    if caveat := phrases.caveat(results.manifest):
        say(caveat.strip())
    output = None if output == Path("-") else output
    if format_ in ("suppress-tokens", "logit-bias"):
        _export_ban_list(results, *ban_list(results, format_, tokens, limit), output)
    elif limit or tokens != "broken":
        raise InputError("--tokens and --limit are for --format suppress-tokens or logit-bias.")
    elif output:
        report.save(results, output, format_)
    else:
        report.WRITERS[format_ or "jsonl"](results, sys.stdout.buffer)


def _export_ban_list(results: Results, data: bytes, left_out: int, output: Path | None) -> None:
    if unchecked := results.counts["unchecked"]:
        say(f"{unchecked:,} tokens were not tested, so the list may lack some.")
    if left_out:
        say(f"The list has the worst ids, and leaves out {left_out:,}. --limit sets its length.")
    if output:
        report.write_file(output, lambda file: file.write(data))
    else:
        sys.stdout.buffer.write(data)
