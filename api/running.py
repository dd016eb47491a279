"""Runs a job for a script or a notebook: a progress bar, and then a value or an error."""

import sys
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import TypeVar

from tqdm.auto import tqdm

from glitchprober.engine.errors import InputError, JobError
from glitchprober.engine.escapes import printable
from glitchprober.engine.jobs.job import Job, keep_value
from glitchprober.engine.jobs.progress import Progress
from glitchprober.engine.jobs.scheduler import Scheduler
from glitchprober.engine.steps import Steps
from glitchprober.gp_tui.text import phrases

T = TypeVar("T")
DRAW_SECONDS = 0.25


def run_job(work: Callable[[Job], Steps[T]], progress: bool, notes: bool = True) -> T:
    """The engine thread does the work, so the caller's `no_grad` or autocast has no effect."""
    values: list[T] = []
    scheduler = Scheduler()
    job = scheduler.submit(partial(keep_value, work, values))
    try:
        with closing(ProgressBar(progress, notes)) as bar:
            while not job.wait(DRAW_SECONDS):
                bar.show(job.snapshot)
            bar.show(job.snapshot)
    finally:  # after Ctrl+C, too, a model in memory is given back before the caller goes on
        job.stop()
        job.wait()
        scheduler.models.clear()
    if job.snapshot.error:
        raise (InputError if job.snapshot.bad_input else JobError)(job.snapshot.error)
    if not values:
        raise JobError("The job was stopped. The same call carries on from where it was.")
    return values[0]


def require_no_problems(problems: list[str]) -> None:
    """Where a command exits with 2 for what it could not read or judge, a caller gets an error."""
    if problems:
        raise InputError("\n".join(problems))


class ProgressBar:
    """One bar for the stage at hand. Notes are printed even without it."""

    def __init__(self, is_wanted: bool, with_notes: bool) -> None:
        self._with_notes = with_notes
        self._bar = tqdm(
            leave=False,
            disable=None if is_wanted else True,  # None: only on a terminal or in a notebook
            bar_format="{desc} {bar}",
            total=1,
        )
        self._notes = 0

    def show(self, progress: Progress) -> None:
        for note in progress.notes[self._notes :] if self._with_notes else ():
            tqdm.write(printable(note), file=sys.stderr)
        self._notes = len(progress.notes)
        done, total = progress.stages.get(progress.stage, (0, 0))
        self._bar.n = min(done / total, 1) if total else 0
        self._bar.set_description_str(phrases.activity(progress))

    def close(self) -> None:
        self._bar.close()
