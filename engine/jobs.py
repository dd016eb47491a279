"""What the commands and the app ask of the engine. Nothing heavy loads until a job needs it."""

import time
from collections.abc import Callable, Mapping
from pathlib import Path

from engine.errors import InputError, JobError
from engine.model.source import Source, resolve
from engine.progress import Progress
from engine.runs import catalog
from engine.runs.folder import Run
from engine.settings import EXECUTION_SETTINGS, Settings, make_settings
from engine.steps import POLL_SECONDS, Steps
from engine.worker import Interrupted, Job
from profiles.probe import load_probe

# What a job that follows another reports about itself.
OWN_FIELDS = {"state", "error", "bad_input", "load_seconds"}


def scan(model: str, settings: Settings, fresh: bool, job: Job) -> Steps[None]:
    """Starts this scan, or resumes it, follows it or finds it finished."""
    job.update(model=model)
    spec = load_probe(settings.probe)
    source = yield from resolve(model)
    run = catalog.run_for(source.name, source.revision, settings, spec, fresh)

    def work() -> Steps[None]:
        from engine.detect import launch

        if run.exists():
            return launch.continue_scan(run, settings, job)
        return launch.begin_scan(run, source, settings, spec, job)

    yield from _work_or_follow(run, work, job)


def resume(run: Run, execution: Mapping[str, object], job: Job) -> Steps[None]:
    """Continues a run on its stored device and batch size, unless `execution` names others."""
    manifest = run.manifest
    job.update(model=manifest.model)
    # A run folder may come from someone else, so its word on remote code counts for nothing.
    stored = manifest.settings.model_dump(exclude={"trust_remote_code"})
    settings = make_settings(stored | dict(execution))

    def work() -> Steps[None]:
        if Source(manifest.model, manifest.revision).is_folder:
            yield from _require_unchanged(run)
        from engine.detect import launch

        yield from launch.continue_scan(run, settings, job)

    yield from _work_or_follow(run, work, job)


def take_up(target: str, typed: Mapping[str, object], fresh: bool, job: Job) -> Steps[None]:
    """Resumes `target` if it names a run, and scans it otherwise."""
    if (run := catalog.named_run(target)) is None:
        yield from scan(target, make_settings(typed), fresh, job)
    elif fresh or not EXECUTION_SETTINGS.issuperset(typed):
        raise InputError(
            f"{run.name} is a run, and its settings are fixed. "
            f"For a new scan, name the model: {run.manifest.model}"
        )
    else:
        yield from resume(run, typed, job)


def watch(run: Run, job: Job) -> Steps[None]:
    """Mirrors the progress of the job that holds the run, and ends as that job ends."""
    yield from _follow(run, job)
    last = run.read_progress() or Progress()
    if last.state == "failed":
        raise (InputError if last.bad_input else JobError)(last.error)
    if last.state != "finished":
        raise Interrupted


def _follow(run: Run, job: Job) -> Steps[None]:
    while True:
        is_running = run.is_locked()
        if progress := run.read_progress():
            job.update(**{name: value for name, value in progress if name not in OWN_FIELDS})
        job.update(run=str(run.path), following=True)
        if not is_running:
            return
        time.sleep(2 * POLL_SECONDS)
        yield


def _work_or_follow(run: Run, work: Callable[[], Steps[None]], job: Job) -> Steps[None]:
    if run.exists() and catalog.overview(run).state == "finished":
        job.update(run=str(run.path))
        return
    while not job.own(run):
        yield from _follow(run, job)
        if run.exists():
            return (yield from watch(run, job))
        # The other job ended before it had begun the run. This one may fare better.
    yield from work()


def _require_unchanged(run: Run) -> Steps[None]:
    manifest = run.manifest
    if not Path(manifest.model).is_dir():
        raise InputError(f"Run {run.name} needs its model at {manifest.model}. Put it back there.")
    if (yield from resolve(manifest.model)).revision != manifest.revision:
        raise InputError(
            f"{manifest.model} has changed since run {run.name} began, and results of two models "
            f"are never mixed. Scan it anew: glitchprober scan {manifest.model}"
        )
