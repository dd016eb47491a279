"""What the commands and the app ask of the engine. Nothing heavy loads until a job needs it."""

import time
from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path

from engine.errors import InputError, JobError, NothingToSave
from engine.fix_request import FixRequest, make_plan
from engine.model.source import Source, resolve
from engine.progress import Progress
from engine.runs import catalog
from engine.runs.destination import check_destination, is_saved
from engine.runs.fixes import Fix, PendingFix
from engine.runs.folder import Run
from engine.runs.results import Results
from engine.settings import EXECUTION_SETTINGS, Settings, make_settings
from engine.steps import POLL_SECONDS, Steps
from engine.trial import Question
from engine.worker import Interrupted, Job
from profiles.probe import SLOT, ProbeSpec, load_probe
from profiles.reading import typed_path

Typed = Mapping[str, object]  # settings as the user gave them

# What a job that follows another reports about itself.
OWN_FIELDS = {"state", "error", "bad_input", "load_seconds"}
FREE_REPLY_TOKENS = 32


def scan(model: str, settings: Settings, fresh: bool, job: Job) -> Steps[Run]:
    """Starts this scan, or resumes it, follows it or finds it finished."""
    job.update(model=model)
    spec = load_probe(settings.probe)
    source = yield from resolve(model)
    run = catalog.run_for(source.name, source.revision, settings, spec, fresh)

    yield from _scan_or_follow(run, source, settings, spec, job)
    return run


def resume(run: Run, execution: Typed, job: Job) -> Steps[None]:
    """Continues the run's last job: a fix if one is unfinished, else the scan."""
    job.update(model=run.manifest.model)
    settings = execution_settings(run, execution)
    if pending := run.read_record("pending-fix", PendingFix):
        yield from _fix_or_follow(Results(run), pending, settings, job)
    else:
        if run.pending_fix.exists():  # a damaged one; `fix` still finds its blocks
            run.pending_fix.unlink()
        source = Source(run.manifest.model, run.manifest.revision)
        yield from _scan_or_follow(run, source, settings, None, job)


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


def fix(run: Run, request: FixRequest, execution: Typed, job: Job) -> Steps[Fix]:
    """Starts this fix, or resumes it, follows it or finds it finished."""
    job.update(model=run.manifest.model)
    results = Results(run)
    plan = yield from make_plan(request, results)
    if len(results.labelled) < len(run.manifest.blocks):
        job.note(
            f"The scan is unfinished, so this repairs the {len(plan.tokens):,} tokens found so far."
        )
    save = str(typed_path(request.save).resolve()) if request.save else None
    pending, settings = PendingFix(plan=plan, save=save), execution_settings(run, execution)
    yield from _fix_or_follow(results, pending, settings, job, request.fresh)
    return Fix(run, plan.name)


def ask(results: Results, question: Question, execution: Typed, job: Job) -> Steps[None]:
    """Answers in `job.snapshot.trial`. It takes no lock, so it works beside any other job."""
    manifest, spec = results.manifest, None
    if question.prompt is not None:
        if question.prompt.count(SLOT) != 1:
            raise InputError(f"A prompt needs {SLOT} exactly once, where the token goes.")
        spec = ProbeSpec(
            name="prompt",
            template=question.prompt,
            chat=question.chat,
            max_new_tokens=FREE_REPLY_TOKENS,
        )
    elif question.probe and question.probe not in [probe.name for probe in manifest.probes]:
        spec = load_probe(question.probe)
    settings = execution_settings(results.run, execution)
    job.stage("load")
    yield
    from engine.repair import console

    yield from console.answer(results, question, spec, settings, job)


def under_torchrun(steps: Callable[[Job], Steps[object]], rank: int, job: Job) -> Steps[None]:
    """Rank 0 does the job. The others help it with any scan that it has to do."""
    from engine.crew import board, helping

    if rank:
        yield from helping.help_under_torchrun(job)
    else:
        with closing(board.torchrun_board()):
            yield from steps(job)


def unload(job: Job) -> Steps[None]:
    if job.held.resident:
        from engine.residence import release

        release(job)
    yield


def watch(run: Run, job: Job) -> Steps[None]:
    """Mirrors the progress of the job that holds the run, and ends as that job ends."""
    yield from _follow(run, job)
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


def _scan_or_follow(
    run: Run, source: Source, settings: Settings, spec: ProbeSpec | None, job: Job
) -> Steps[None]:
    """`spec` is the probe to begin with, if the run does not exist yet."""
    if run.exists() and catalog.scan_is_complete(run):
        job.update(run=str(run.path))
        return
    while not job.own(run):
        yield from _follow(run, job)
        if run.exists():
            return (yield from watch(run, job))
        # The other job ended before it had begun the run. This one may fare better.
    job.update(stage="load")  # importing torch is the first part of that
    from engine.crew.leading import crew_for
    from engine.detect import launch

    with crew_for(source, settings) as crew:
        if spec and not run.exists():
            yield from launch.begin_scan(run, source, settings, spec, crew, job)
        else:
            yield from launch.continue_scan(run, settings, crew, job)


def _fix_or_follow(
    results: Results, pending: PendingFix, execution: Settings, job: Job, fresh: bool = False
) -> Steps[None]:
    run, plan = results.run, pending.plan
    folder = Path(pending.save) if pending.save else None
    job.update(fix=plan.name)
    is_pending = run.read_record("pending-fix", PendingFix) == pending
    if folder and not fresh and is_saved(folder, run, plan):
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
        from engine.repair import fixing

        try:
            yield from fixing.run_fix(results, plan, folder, execution, job)
        except InputError as error:
            # If it could not start, or is over, there is nothing to resume.
            if not is_pending or isinstance(error, NothingToSave):
                run.pending_fix.unlink()
            raise
        run.pending_fix.unlink()
