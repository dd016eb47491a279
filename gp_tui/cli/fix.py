from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from glitchprober.engine.commands.run_lookup import find_run
from glitchprober.engine.settings import EXECUTION_SETTINGS, FixSettings, Settings, from_typed
from glitchprober.gp_tui.cli.driving import drive
from glitchprober.gp_tui.cli.options import Json, RunArgument, with_settings


@with_settings(Settings, EXECUTION_SETTINGS, into="execution")
@with_settings(FixSettings)
def fix(
    run: RunArgument,
    typed: dict[str, object],
    execution: dict[str, object],
    keep: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="Your own text, in any format that check reads."),
    ] = None,
    save: Annotated[
        Path | None,
        typer.Option(metavar="PATH", help="Write the repaired model: a new folder, or FILE.gguf."),
    ] = None,
    reference: Annotated[
        str | None,
        typer.Option("--from", metavar="MODEL", help="Copy the rows from a related model."),
    ] = None,
    meanings: Annotated[
        list[str] | None,
        typer.Option("--as", metavar="ID=TEXT", help="Give this token the meaning of this text."),
    ] = None,
    fresh: Annotated[bool, typer.Option("--fresh", help="Do the fix again.")] = False,
    as_json: Json = False,
) -> None:
    """Repair a run's broken tokens and print the scorecard. The same command again resumes."""
    from glitchprober.engine.commands import fix as command
    from glitchprober.engine.commands.fix_request import FixRequest

    settings = from_typed(FixSettings, typed)
    request = FixRequest(settings, keep or [], save, reference, meanings or [], fresh)
    drive(partial(command.fix, find_run(run), request, execution), as_json)
