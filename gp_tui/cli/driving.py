"""Runs a job from the command line: progress while it lasts, then a summary and an exit code."""

import sys
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

import typer

from engine.progress import Progress
from engine.runs.folder import Run
from engine.runs.results import Results
from engine.steps import Steps
from engine.worker import Job, Worker
from gp_tui import signals
from gp_tui.cli.output import ExitCode, complain, print_json, say
from gp_tui.summary import summary_json, summary_lines

DRAW_SECONDS = 0.25


def drive(steps: Callable[[Job], Steps[None]], as_json: bool) -> None:
    started = time.monotonic()
    progress = _watch(Worker(steps))
    if progress.error:
        complain(progress.error)
        if progress.bad_input:
            raise typer.Exit(ExitCode.BAD_INPUT)
    if progress.run and (run := Run(Path(progress.run))).exists():
        results = Results(run)
        if as_json:
            load = progress.load_seconds
            seconds = {"load": round(load, 3), "scan": round(time.monotonic() - started - load, 3)}
            print_json(summary_json(results) | {"seconds": seconds})
        else:
            typer.echo("\n".join(summary_lines(results)))
        next_step = {"finished": "Browse it", "running": "Watch it"}.get(results.state, "Resume it")
        command = "glitchprober resume" if next_step == "Resume it" else "glitchprober"
        say(f"{next_step}: {command} {run.name}")
    if progress.state != "finished":
        raise typer.Exit(ExitCode.FAILED if progress.error else ExitCode.INTERRUPTED)


def _watch(worker: Worker) -> Progress:
    from gp_tui.cli.meters import BarMeter, LogMeter

    deadline = float("inf")

    def stop() -> None:
        nonlocal deadline
        worker.stop()
        deadline = min(deadline, time.monotonic() + signals.STOP_SECONDS)

    meter = BarMeter() if sys.stderr.isatty() else LogMeter()
    with signals.handling(stop, on_hang_up=lambda: None), closing(meter):
        has_ended = False
        while not has_ended and time.monotonic() < deadline:
            has_ended = worker.wait(DRAW_SECONDS)
            with suppress(OSError):  # a lost terminal or log must not end the job
                meter.show(worker.snapshot)
    return worker.snapshot
