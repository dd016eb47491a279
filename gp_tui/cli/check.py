import sys
from typing import Annotated

import orjson
import typer

from glitchprober.engine.runs import catalog
from glitchprober.engine.runs.export import terminal_safe_json
from glitchprober.engine.runs.results import Results
from glitchprober.engine.settings import Format
from glitchprober.gp_tui.cli.options import Json, RunArgument, Tokens
from glitchprober.gp_tui.cli.output import ExitCode, complain, say
from glitchprober.gp_tui.text import phrases
from glitchprober.gp_tui.text.data import check_totals, hit_line


def check(
    run: RunArgument,
    files: Annotated[
        list[str], typer.Argument(metavar="FILE...", help="Files or folders; - is standard input.")
    ],
    tokens: Tokens = "broken",
    fields: Annotated[
        list[str] | None,
        typer.Option("--field", metavar="NAME", help="Only this column or key. May be repeated."),
    ] = None,
    format_: Annotated[
        Format | None,
        typer.Option("--format", help="Default: by each file's ending."),
    ] = None,
    allow_partial: Annotated[
        bool, typer.Option("--allow-partial", help="Use a run that leaves tokens unchecked.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Find a run's glitch tokens in text and data sets. Exits with 1 if there are any."""
    from glitchprober.engine.data.search import Check

    results = Results(catalog.find_run(run))
    search, out = Check(results, tokens, allow_partial), sys.stdout.buffer
    # Hits are written as they come, so that their number costs no memory.
    out.write(b'{"hits":[' * as_json)
    separator = b""
    for hits in filter(None, search.hits(files, fields or [], format_)):
        if as_json:
            out.write(separator + terminal_safe_json(orjson.dumps(hits))[1:-1])
            separator = b","
        else:
            typer.echo("\n".join(map(hit_line, hits)))
    if as_json:
        counts = {str(token): count for token, count in search.counts.most_common()}
        rest = {"counts": counts, "files": search.files, "problems": search.problems}
        out.write(b"]," + terminal_safe_json(orjson.dumps(rest))[1:] + b"\n")
    elif search.counts or not search.problems:
        typer.echo("\n".join(check_totals(search, results.vocabulary.texts, tokens)))
    out.flush()
    if caveat := phrases.caveat(results.manifest):
        say(caveat.strip())
    for problem in search.problems:
        complain(problem)
    raise typer.Exit(
        ExitCode.BAD_INPUT
        if search.problems
        else ExitCode.FOUND
        if search.counts
        else ExitCode.DONE
    )
