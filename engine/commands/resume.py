"""Goes on with whatever a run left unfinished."""

from glitchprober.engine.commands.existing import Typed, execution_settings
from glitchprober.engine.commands.fix import fix_or_follow
from glitchprober.engine.commands.scan import scan, scan_or_follow
from glitchprober.engine.commands.served import server_of
from glitchprober.engine.errors import InputError
from glitchprober.engine.jobs.job import Job
from glitchprober.engine.jobs.model_cache import source_of
from glitchprober.engine.runs import catalog
from glitchprober.engine.runs.fixes import PendingFix
from glitchprober.engine.runs.folder import Run
from glitchprober.engine.runs.results import Results
from glitchprober.engine.settings import RESUME_SETTINGS, make_settings
from glitchprober.engine.steps import Steps


def resume(run: Run, execution: Typed, job: Job) -> Steps[None]:
    """Continues the run's last job: a fix if one is unfinished, else the scan."""
    job.update(model=run.manifest.model)
    settings = execution_settings(run, execution)
    if settings.server and not run.manifest.settings.server:
        raise InputError(f"Run {run.name} is not of a server. Leave out --server.")
    if pending := run.read_record("pending-fix", PendingFix):
        yield from fix_or_follow(Results(run), pending, settings, job)
    else:
        if run.pending_fix.exists():  # a damaged one; `fix` still finds its blocks
            run.pending_fix.unlink()
        source = source_of(run)
        server = None
        if settings.server and not (run.is_locked() or catalog.scan_is_complete(run)):
            server = yield from server_of(run, settings, job, is_typed="server" in execution)
        yield from scan_or_follow(run, source, settings, None, server, job)


def take_up(target: str, typed: Typed, fresh: bool, job: Job) -> Steps[None]:
    """Resumes `target` if it names a run, and scans it otherwise."""
    if (run := catalog.named_run(target)) is None:
        yield from scan(target, make_settings(typed), fresh, job)
    elif fresh or not RESUME_SETTINGS.issuperset(typed):
        raise InputError(
            f"{run.name} is a run, and its settings are fixed. "
            f"For a new scan, name the model: {run.manifest.model}"
        )
    else:
        yield from resume(run, typed, job)
