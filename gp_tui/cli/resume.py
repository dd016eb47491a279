from functools import partial
from typing import Annotated

import typer

from engine.errors import InputError
from engine.runs import catalog
from engine.runs.folder import Run
from engine.settings import EXECUTION_SETTINGS, Settings
from gp_tui.cli.driving import drive
from gp_tui.cli.options import Json, with_settings


@with_settings(Settings, EXECUTION_SETTINGS)
def resume(
    typed: dict[str, object],
    run: Annotated[
        str | None, typer.Argument(metavar="[RUN]", help="Default: the latest unfinished run.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Continue a run's scan or fix from its last checkpoint."""
    from engine import jobs

    drive(partial(jobs.resume, catalog.find_run(run) if run else _latest(), typed), as_json)


def _latest() -> Run:
    runs, _ = catalog.all_runs()
    if not runs:
        raise InputError("There is no run to resume. Start one: glitchprober scan MODEL")
    return next((run for run in runs if catalog.overview(run).state != "finished"), runs[0])
