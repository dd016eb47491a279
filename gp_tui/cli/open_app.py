import sys
from functools import partial
from typing import Annotated

import typer

from glitchprober.engine.distributed import torchrun_rank
from glitchprober.engine.errors import InputError
from glitchprober.engine.settings import Settings, make_settings
from glitchprober.gp_tui.cli.driving import drive
from glitchprober.gp_tui.cli.options import Fresh, Json, with_settings


@with_settings(Settings)
def open_app(
    typed: dict[str, object],
    target: Annotated[
        str | None, typer.Argument(metavar="[MODEL or RUN]", help="What to scan, resume or watch.")
    ] = None,
    fresh: Fresh = False,
    as_json: Json = False,
) -> None:
    """Open the app (the default command). Without a terminal, this acts as `scan`."""
    from glitchprober.engine.commands.resume import take_up

    make_settings(typed)
    if not as_json and torchrun_rank() is None and sys.stdin.isatty() and sys.stdout.isatty():
        from glitchprober.gp_tui.launch import run_app
        from glitchprober.gp_tui.session import Request

        raise typer.Exit(run_app(Request(target or "", typed, fresh)))
    if target is None:
        raise InputError("The app needs a terminal. Without one, use: glitchprober scan MODEL")
    drive(partial(take_up, target, typed, fresh), as_json)
