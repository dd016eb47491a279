"""Runs a job from the command line: progress while it lasts, then a summary and an exit code."""

import sys
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

import typer

from glitchprober.engine.distributed import torchrun_rank
from glitchprober.engine.jobs.job import Job, Work, keep_value
from glitchprober.engine.jobs.progress import Progress
from glitchprober.engine.jobs.scheduler import Scheduler
from glitchprober.engine.runs.fixes import Fix
from glitchprober.engine.runs.folder import Run
from glitchprober.engine.runs.results import Results
from glitchprober.engine.steps import Steps
from glitchprober.gp_tui import signals
from glitchprober.gp_tui.cli.output import ExitCode, complain, print_json, say
from glitchprober.gp_tui.text import phrases
from glitchprober.gp_tui.text.scorecard import scorecard_lines
from glitchprober.gp_tui.text.summary import finding_lines, summary_json, summary_lines

T = TypeVar("T")
DRAW_SECONDS = 0.25


def drive(steps: Work, as_json: bool) -> None:
    started = time.monotonic()
    progress = watch(steps)
    if not progress.bad_input and progress.run and (run := Run(Path(progress.run))).exists():
        results = Results(run)
        card = Fix(run, progress.fix).read_scorecard() if progress.fix else None
        if as_json:
            load = progress.load_seconds
            seconds = {"load": round(load, 3), "scan": round(time.monotonic() - started - load, 3)}
            summary = summary_json(results) | {"seconds": seconds}
            print_json(summary | (card.model_dump() if card else {}))
        elif card:
            title, *rest = scorecard_lines(card, results.vocabulary.texts)
            typer.echo("\n".join([title + phrases.caveat(results.manifest), *rest]))
        elif not progress.fix:
            typer.echo("\n".join(summary_lines(results)))
        if progress.saved:
            say(f"Saved {progress.saved}")
        say(_next_step(results, is_fixed=card is not None))
    elif as_json and progress.bad_input and not progress.fix:
        print_json(progress.model_dump(include={"model", "state", "error", "findings"}))
    elif progress.bad_input:
        for line in finding_lines(progress.findings):
            say(line)
    raise typer.Exit(exit_code(progress))


def complete(steps: Work) -> Progress:
    """Exits unless the job finishes."""
    if code := exit_code(progress := watch(steps)):
        raise typer.Exit(code)
    return progress


def value_of(work: Callable[[Job], Steps[T]]) -> T:
    """What the job returns. Exits unless it finishes."""
    values: list[T] = []
    complete(partial(keep_value, work, values))
    return values[0]


def exit_code(progress: Progress) -> ExitCode:
    if progress.error:
        return ExitCode.BAD_INPUT if progress.bad_input else ExitCode.FAILED
    return ExitCode.DONE if progress.state == "finished" else ExitCode.INTERRUPTED


def _next_step(results: Results, is_fixed: bool) -> str:
    name = results.run.name
    if results.state == "running":
        return f"Watch it: glitchprober {name}"
    if results.state != "finished":
        return f"Resume it: glitchprober resume {name}"
    if is_fixed:
        return f"Try a token: glitchprober try {name} TEXT"
    return f"Browse it: glitchprober {name}"


def watch(steps: Work) -> Progress:
    """Runs a job with its progress on standard error, and its error if it ends in one."""
    from glitchprober.gp_tui.cli.meters import BarMeter, LogMeter

    if (rank := torchrun_rank()) is not None:
        from glitchprober.engine.commands.scan import under_torchrun

        steps = partial(under_torchrun, steps, rank)
    job, deadline = Scheduler().submit(steps), float("inf")

    def stop() -> None:
        nonlocal deadline
        job.stop()
        deadline = min(deadline, time.monotonic() + signals.STOP_SECONDS)

    meter = BarMeter() if sys.stderr.isatty() and not rank else LogMeter()
    with signals.handling(stop, on_hang_up=lambda: None), closing(meter):
        has_ended = False
        while not has_ended and time.monotonic() < deadline:
            has_ended = job.wait(DRAW_SECONDS)
            with suppress(OSError):  # a lost terminal or log must not end the job
                meter.show(Progress() if rank else job.snapshot)
    if rank:  # only rank 0 prints
        raise typer.Exit(exit_code(job.snapshot))
    if job.snapshot.error:
        complain(job.snapshot.error)
    return job.snapshot
