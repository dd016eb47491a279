import time

import typer

from glitchprober.engine.commands.run_lookup import find_running
from glitchprober.gp_tui.cli.options import RunArgument
from glitchprober.gp_tui.cli.output import ExitCode, complain, say

PATIENCE_SECONDS = 60


def stop(run: RunArgument) -> None:
    """Stop a run's job, wherever it was started. Its finished blocks are kept."""
    found = find_running(run)
    if not found.is_locked():
        say(f"{found.name} is not running.")
        return
    found.stop_request.touch()
    deadline = time.monotonic() + PATIENCE_SECONDS
    while found.is_locked():
        if time.monotonic() > deadline:
            complain(f"{found.name} is in a long step. It will stop when that step ends.")
            raise typer.Exit(ExitCode.FAILED)
        time.sleep(0.1)
    say(f"Stopped {found.name}.")
