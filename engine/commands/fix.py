"""Repairs a run's tokens."""

from pathlib import Path

from glitchprober.engine.commands.existing import Typed, execution_settings, watch
from glitchprober.engine.commands.fix_request import FixRequest, make_plan
from glitchprober.engine.errors import InputError, NothingToSave
from glitchprober.engine.jobs.job import Job
from glitchprober.engine.jobs.model_cache import require_weights
from glitchprober.engine.runs.destination import check_destination, is_saved
from glitchprober.engine.runs.fixes import Fix, PendingFix
from glitchprober.engine.runs.folder import Run
from glitchprober.engine.runs.results import Results
from glitchprober.engine.settings import Settings
from glitchprober.engine.steps import Steps
from glitchprober.profiles.reading import typed_path


def fix(run: Run, request: FixRequest, execution: Typed, job: Job) -> Steps[Fix]:
    """Starts this fix, or resumes it, follows it or finds it finished."""
    job.update(model=run.manifest.model)
    require_weights(run)
    results = Results(run)
    plan = yield from make_plan(request, results)
    if len(results.labelled) < len(run.manifest.blocks):
        job.note(
            f"The scan is unfinished, so this repairs the {len(plan.tokens):,} tokens found so far."
        )
    save = str(typed_path(request.save).resolve()) if request.save else None
    pending, settings = PendingFix(plan=plan, save=save), execution_settings(run, execution)
    yield from fix_or_follow(results, pending, settings, job, request.fresh)
    return Fix(run, plan.name)


def fix_or_follow(
    results: Results, pending: PendingFix, execution: Settings, job: Job, fresh: bool = False
) -> Steps[None]:
    run, plan = results.run, pending.plan
    folder = Path(pending.save) if pending.save else None
    job.update(fix=plan.name)
    is_pending = run.read_record("pending-fix", PendingFix) == pending
    if folder and not fresh and is_saved(folder, run, plan):
        job.update(saved=str(folder))
        folder = None
    if folder:
        check_destination(folder, run, plan)
    if not (folder or fresh or is_pending) and Fix(run, plan.name).read_scorecard():
        job.update(run=str(run.path))
    elif is_pending and not fresh and run.is_locked():
        yield from watch(run, job)
    else:
        job.require(run)
        if fresh:
            Fix(run, plan.name).delete()
        run.write_record("pending-fix", pending)
        job.update(stage="load")
        from glitchprober.engine.repair import fixing

        try:
            yield from fixing.run_fix(results, plan, folder, execution, job)
        except InputError as error:
            # If it could not start, or is over, there is nothing to resume.
            if not is_pending or isinstance(error, NothingToSave):
                run.pending_fix.unlink()
            raise
        run.pending_fix.unlink()
