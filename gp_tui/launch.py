"""Runs the app in a terminal, and sees to the job that outlasts it."""

import asyncio
import subprocess
import sys

from glitchprober.gp_tui import signals
from glitchprober.gp_tui.app import GlitchProberApp, Parting
from glitchprober.gp_tui.cli.output import ExitCode, say
from glitchprober.gp_tui.session import Request, Session


def run_app(request: Request) -> ExitCode:
    session = Session()
    app = GlitchProberApp(session, request)
    loop = asyncio.new_event_loop()
    was_signalled = False

    def close(parting: Parting) -> None:
        if not loop.is_closed():
            loop.call_soon_threadsafe(app.exit, parting)

    def stop() -> None:
        nonlocal was_signalled
        was_signalled = True
        session.stop()
        close("stop")

    with signals.handling(stop, on_hang_up=lambda: close("carry on")):
        # An app that crashes, or loses its terminal first, gives no answer: the job carries on.
        parting = app.run(loop=loop) or "carry on"
        if session.job and session.is_working and parting == "carry on":
            say("The app has closed, and the job carries on. Ctrl+C stops it.")
            while not session.job.wait(0.25) and not was_signalled:
                pass
        was_working = session.is_working
        session.stop()
        if session.job:
            session.job.wait(signals.STOP_SECONDS)

    name = session.run.name if session.run and session.run.exists() else None
    if was_working and parting == "detach":
        _detach(session)
        say(f"The job goes on. Watch it: glitchprober {name or session.request.target}")
    elif was_working and name:
        say(f"Stopped. Resume it: glitchprober resume {name}")
    if was_signalled:
        return ExitCode.INTERRUPTED
    return ExitCode.FAILED if app.return_code else ExitCode.DONE


def _detach(session: Session) -> None:
    """A thread cannot give the shell back, so a new process takes the run up."""
    # -P keeps the current folder off the path: its files must not replace a library.
    subprocess.Popen(
        [sys.executable, "-P", "-m", "glitchprober.gp_tui", *session.successor().arguments()],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
