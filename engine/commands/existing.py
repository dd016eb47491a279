"""For a run that exists: the settings to go on with, and following another process's job."""

import time
from collections.abc import Mapping

from glitchprober.engine.errors import InputError, JobError
from glitchprober.engine.jobs.job import Interrupted, Job
from glitchprober.engine.jobs.progress import Progress
from glitchprober.engine.runs.folder import Run
from glitchprober.engine.settings import Settings, make_settings
from glitchprober.engine.steps import POLL_SECONDS, Steps

Typed = Mapping[str, object]  # settings as the user gave them

# What a job that follows another reports about itself.
OWN_FIELDS = {"state", "error", "bad_input", "load_seconds"}


def watch(run: Run, job: Job) -> Steps[None]:
    """Mirrors the progress of the job that holds the run, and ends as that job ends."""
    yield from follow(run, job)
    last = run.read_progress() or Progress()
    if last.state == "failed":
        raise (InputError if last.bad_input else JobError)(last.error)
    if last.state != "finished":
        raise Interrupted


def execution_settings(run: Run, typed: Typed) -> Settings:
    """The run's settings, with its stored device and batch size unless the user names others."""
    # A run folder may come from someone else, so its word on remote code counts for nothing.
    stored = run.manifest.settings.model_dump(exclude={"trust_remote_code", "gpus"})
    return make_settings(stored | dict(typed))


def follow(run: Run, job: Job) -> Steps[None]:
    while True:
        is_running = run.is_locked()
        if progress := run.read_progress():
            job.update(**{name: value for name, value in progress if name not in OWN_FIELDS})
        job.update(run=str(run.path), following=True)
        if not is_running:
            return
        time.sleep(2 * POLL_SECONDS)
        yield
