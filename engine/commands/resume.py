"""Goes on with whatever a run left unfinished."""

import time
from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path

from glitchprober.engine.errors import InputError, JobError, NothingToSave
from glitchprober.engine.model.source import Source, resolve
from glitchprober.engine.jobs.progress import Progress
from glitchprober.engine.runs import catalog
from glitchprober.engine.runs.destination import check_destination, is_saved
from glitchprober.engine.runs.fixes import Fix, PendingFix
from glitchprober.engine.runs.folder import Run
from glitchprober.engine.runs.results import Results
from glitchprober.engine.settings import EXECUTION_SETTINGS, Settings, make_settings
from glitchprober.engine.steps import POLL_SECONDS, Steps
from glitchprober.engine.records.console import Question
from glitchprober.engine.jobs.job import Interrupted, Job
from glitchprober.profiles.probe import SLOT, ProbeSpec, load_probe
from glitchprober.profiles.reading import typed_path

from glitchprober.engine.commands.existing import Typed, execution_settings, follow, watch
from glitchprober.engine.commands.fix import fix_or_follow
from glitchprober.engine.commands.scan import scan, scan_or_follow


def resume(run: Run, execution: Typed, job: Job) -> Steps[None]:
    """Continues the run's last job: a fix if one is unfinished, else the scan."""
    job.update(model=run.manifest.model)
    settings = execution_settings(run, execution)
    if pending := run.read_record("pending-fix", PendingFix):
        yield from fix_or_follow(Results(run), pending, settings, job)
    else:
        if run.pending_fix.exists():  # a damaged one; `fix` still finds its blocks
            run.pending_fix.unlink()
        source = Source(run.manifest.model, run.manifest.revision)
        yield from scan_or_follow(run, source, settings, None, job)


def take_up(target: str, typed: Typed, fresh: bool, job: Job) -> Steps[None]:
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


