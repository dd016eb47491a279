"""The commands for a model that the caller has in memory. Its runs are stored like any others."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from glitchprober.engine.commands import fix as fix_command
from glitchprober.engine.commands import scan as scan_command
from glitchprober.engine.commands.existing import Typed
from glitchprober.engine.commands.fix_request import FixRequest
from glitchprober.engine.errors import InputError
from glitchprober.engine.jobs.job import Job
from glitchprober.engine.jobs.model_cache import CachedModel
from glitchprober.engine.model.source import InMemory, Source
from glitchprober.engine.runs import catalog
from glitchprober.engine.runs.fixes import Fix
from glitchprober.engine.runs.folder import Run
from glitchprober.engine.runs.results import Results
from glitchprober.engine.settings import Settings, expand_ranges, make_settings
from glitchprober.engine.steps import Steps

T = TypeVar("T")
LOADING_SETTINGS = ("device", "dtype", "gpus", "max_memory", "server")


def scan(given: InMemory, settings: Settings, fresh: bool, job: Job) -> Steps[Run]:
    def work(source: Source) -> Steps[Run]:
        return scan_command.scan(source, settings, fresh, job)

    return with_model(given, settings, work, job)


def find_run(given: InMemory, job: Job) -> Steps[Run]:
    """The best run of the model's present weights. If there is none, it is scanned."""
    settings = Settings()
    return with_model(given, settings, partial(_find_or_scan, settings, job), job)


def fix(
    given: InMemory, run: Run | None, request: FixRequest, execution: Typed, job: Job
) -> Steps[Fix]:
    """Writes the new rows into the model."""
    from glitchprober.engine.repair.saving import in_place

    if request.save:
        raise InputError("A model in memory is fixed in place. Save it with its save_pretrained.")
    if request.settings.method != "embedding":
        raise InputError("Only the embedding method can fix a model in memory.")
    in_place.require_plain_layers(given)
    settings = make_settings({**execution, "ids": request.settings.ids})

    def work(source: Source) -> Steps[Fix]:
        if run and run.manifest.revision != source.revision:
            raise InputError(
                f"The model has changed since run {run.name}. Give the model itself, and it is "
                "scanned anew."
            )
        scanned = run or (yield from _find_or_scan(settings, job, source))
        return (yield from fix_command.fix(scanned, request, execution, job))

    done = yield from with_model(given, settings, work, job)
    in_place.write_rows(given, done.read_repairs("settled") or [], job)
    return done


def with_model(
    given: InMemory, settings: Settings, work: Callable[[Source], Steps[T]], job: Job
) -> Steps[T]:
    """While the work lasts, the model is in the model cache, as if it had been loaded."""
    job.stage("load")
    from glitchprober.engine.model.borrowing import borrowed, identify

    for name in settings.model_fields_set.intersection(LOADING_SETTINGS):
        raise InputError(f"A model in memory runs as it is and where it is. Leave out {name}.")
    with borrowed(given, settings.stock_kernels) as model:
        source = yield from identify(model)
        job.models.cached = CachedModel(source, model, settings)
        try:
            return (yield from work(source))
        finally:
            job.models.cached = None


def _find_or_scan(settings: Settings, job: Job, source: Source) -> Steps[Run]:
    for run in catalog.best_first(catalog.runs_of(source.name)):
        if run.manifest.revision == source.revision and _covers(run, settings.ids):
            return run
    run = yield from scan_command.scan(source, settings, False, job)
    job.start_over()
    return run


def _covers(run: Run, ids: str | None) -> bool:
    if not catalog.scan_is_complete(run):
        return False
    if ids is None:
        return True
    results = Results(run)
    asked = expand_ranges(ids, len(results.vocabulary), "ids")
    return all(results.tested[token] or token in results.vocabulary.reasons for token in asked)
