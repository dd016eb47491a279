import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated

import orjson
import typer

from glitchprober.engine.commands.run_lookup import find_run
from glitchprober.engine.runs.export import terminal_safe_json
from glitchprober.engine.runs.results import Results
from glitchprober.gp_tui.cli.options import (
    Allow,
    AllowPartial,
    DataFormat,
    Fields,
    Json,
    RunArgument,
    Tokens,
)
from glitchprober.gp_tui.cli.output import ExitCode, complain, say
from glitchprober.gp_tui.text import phrases
from glitchprober.gp_tui.text.data import check_totals, hit_line

if TYPE_CHECKING:
    from glitchprober.engine.data.check import Check
    from glitchprober.engine.data.search import Hit


def check(
    run: RunArgument,
    files: Annotated[
        list[str], typer.Argument(metavar="FILE...", help="Files or folders; - is standard input.")
    ],
    tokens: Tokens = "broken",
    allow: Allow = None,
    fields: Fields = None,
    format_: DataFormat = None,
    allow_partial: AllowPartial = False,
    as_json: Json = False,
) -> None:
    """Find a run's broken tokens in text and data sets. Exits with 1 if there are any."""
    from glitchprober.engine.data.check import Check
    from glitchprober.engine.data.reading import Data

    results = Results(find_run(run))
    search = Check(results, tokens, allow_partial, allow or [])
    batches = filter(None, search.hits(Data(files, fields or [], format_)))
    if as_json:
        _print_json(search, batches)
    else:
        for hits in batches:
            typer.echo("\n".join(map(hit_line, hits)))
        if search.counts or not search.problems:
            typer.echo("\n".join(check_totals(search)))
    if caveat := phrases.caveat(results.manifest):
        say(caveat.strip())
    for problem in search.problems:
        complain(problem)
    if search.problems:
        raise typer.Exit(ExitCode.BAD_INPUT)
    raise typer.Exit(ExitCode.FOUND if search.counts else ExitCode.DONE)


def _print_json(search: "Check", batches: Iterable[list["Hit"]]) -> None:
    """Hits are written as they come, so that their number costs no memory."""
    out, separator = sys.stdout.buffer, b""
    out.write(b'{"hits":[')
    for hits in batches:
        out.write(separator + terminal_safe_json(orjson.dumps(hits))[1:-1])
        separator = b","
    totals = {
        "counts": {str(token): count for token, count in search.counts.most_common()},
        "files": search.files,
        "unchecked": search.unchecked.total(),
        "problems": search.problems,
    }
    out.write(b"]," + terminal_safe_json(orjson.dumps(totals))[1:] + b"\n")
    out.flush()
