from functools import partial
from typing import Annotated

import typer

from glitchprober.engine.commands.run_lookup import find_unfinished
from glitchprober.engine.errors import InputError
from glitchprober.engine.runs import catalog
from glitchprober.engine.runs.folder import Run
from glitchprober.engine.settings import RESUME_SETTINGS, Settings
from glitchprober.gp_tui.cli.driving import drive
from glitchprober.gp_tui.cli.options import Json, with_settings


@with_settings(Settings, RESUME_SETTINGS)
def resume(
    typed: dict[str, object],
    run: Annotated[
        str | None, typer.Argument(metavar="[RUN]", help="Default: the latest unfinished run.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Continue a run's scan or fix from its last checkpoint."""
    from glitchprober.engine.commands import resume as command

    drive(partial(command.resume, find_unfinished(run) if run else _latest(), typed), as_json)


def _latest() -> Run:
    runs, _ = catalog.all_runs()
    if not runs:
        raise InputError("There is no run to resume. Start one: glitchprober scan MODEL")
    return next((run for run in runs if catalog.overview(run).state != "finished"), runs[0])
