"""Scans a model."""

from contextlib import closing
from typing import TYPE_CHECKING

from glitchprober.engine.commands.existing import follow, watch
from glitchprober.engine.commands.run_lookup import find_source
from glitchprober.engine.commands.served import open_server
from glitchprober.engine.jobs.job import Job, Work
from glitchprober.engine.model.source import Source
from glitchprober.engine.runs import catalog
from glitchprober.engine.runs.folder import Run
from glitchprober.engine.runs.results import Results
from glitchprober.engine.settings import Settings
from glitchprober.engine.steps import Steps
from glitchprober.profiles.probe import ProbeSpec, load_probe

if TYPE_CHECKING:
    from glitchprober.engine.backends.server.backend import ServerBackend
    from glitchprober.engine.diagnose.backend import Backend


def scan(model: str | Source, settings: Settings, fresh: bool, job: Job) -> Steps[Run]:
    """Starts this scan, or resumes it, follows it or finds it finished."""
    spec = load_probe(settings.probe)
    source, server = yield from locate(model, settings, job)
    return (yield from scan_located(source, server, settings, spec, fresh, job))


def locate(
    model: str | Source, settings: Settings, job: Job
) -> Steps[tuple[Source, "ServerBackend | None"]]:
    """The model as it is now, and the server that runs it, if the settings name one."""
    name = model if isinstance(model, str) else model.name
    job.update(model=name)
    if settings.server:
        server = yield from open_server(name, settings, job)
        return server.source, server
    return (yield from find_source(model)) if isinstance(model, str) else model, None


def scan_located(
    source: Source,
    server: "ServerBackend | None",
    settings: Settings,
    spec: ProbeSpec,
    fresh: bool,
    job: Job,
) -> Steps[Run]:
    run = catalog.run_for(source.name, source.revision, settings, spec, fresh)
    if server and run.exists() and not (yield from server.is_as_scanned(Results(run))):
        job.note(f"The server no longer answers as in {run.name}, so this is a new run.")
        run = catalog.run_for(source.name, source.revision, settings, spec, fresh=True)
    yield from scan_or_follow(run, source, settings, spec, server, job, fresh)
    return run


def scan_or_follow(
    run: Run,
    source: Source,
    settings: Settings,
    spec: ProbeSpec | None,
    server: "Backend | None",
    job: Job,
    fresh: bool = False,
) -> Steps[None]:
    """`spec` is the probe to begin with, if the run does not exist yet."""
    if run.exists() and catalog.scan_is_complete(run):
        job.update(run=str(run.path))
        return
    while not job.own(run):
        yield from follow(run, job)
        if run.exists():
            return (yield from watch(run, job))
        # The other job ended before it had begun the run. This one may fare better.
    job.update(stage="load")  # importing torch is the first part of that
    from glitchprober.engine.detect import launch
    from glitchprober.engine.distributed.leader import workers_for

    with workers_for(source, settings, job.has_torchrun_helpers) as workers:
        if spec and not run.exists():
            yield from launch.begin_scan(run, source, settings, spec, server, workers, job, fresh)
        else:
            yield from launch.continue_scan(run, settings, server, workers, job)


def under_torchrun(work: Work, rank: int, job: Job) -> Steps[None]:
    """Rank 0 does the job. The others help it with any scan that it has to do."""
    from glitchprober.engine.distributed import work_queue, worker

    if rank:
        yield from worker.help_under_torchrun(job)
    else:
        job.has_torchrun_helpers = True
        with closing(work_queue.torchrun_queue()):
            yield from work(job)
