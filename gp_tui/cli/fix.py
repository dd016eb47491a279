from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from engine.runs import catalog
from engine.settings import EXECUTION_SETTINGS, FixSettings, Settings, from_typed
from gp_tui.cli.driving import drive
from gp_tui.cli.options import Json, RunArgument, with_settings


@with_settings(Settings, EXECUTION_SETTINGS, into="execution")
@with_settings(FixSettings)
def fix(
    run: RunArgument,
    typed: dict[str, object],
    execution: dict[str, object],
    keep: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="Text on which the model must behave as before."),
    ] = None,
    save: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write the repaired model to a new folder.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Repair a run's glitch tokens and print the scorecard. The same command again resumes."""
    from engine import jobs

    settings = from_typed(FixSettings, typed)
    drive(partial(jobs.fix, catalog.find_run(run), settings, keep or [], save, execution), as_json)
