"""Which run a user means by a model's name."""

import shlex

from glitchprober.engine.errors import InputError
from glitchprober.engine.jobs.model_cache import source_of
from glitchprober.engine.model.source import Source, has_same_files, present_revision, resolve
from glitchprober.engine.runs import catalog
from glitchprober.engine.runs.folder import Run
from glitchprober.engine.steps import Steps, in_background, result_of


def find_run(text: str) -> Run:
    """By folder, then by name, then by model: the best run of the weights that it has now."""
    if run := catalog.named_run(text):
        return run
    return catalog.best_first(present_runs(text))[0]


def find_unfinished(text: str) -> Run:
    if run := catalog.named_run(text):
        return run
    runs = present_runs(text)
    unfinished = [run for run in runs if catalog.overview(run).state != "finished"]
    return catalog.best_first(unfinished or runs)[0]


def find_running(text: str) -> Run:
    """Whatever has become of its model."""
    runs = _named_or_all(text)
    return next((run for run in runs if run.is_locked()), runs[0])


def find_only_run(text: str) -> Run:
    runs = _named_or_all(text)
    if len(runs) > 1:
        names = ", ".join(run.name for run in runs)
        raise InputError(f"{text} has {len(runs)} runs. Name one of them: {names}")
    return runs[0]


def present_runs(model: str) -> list[Run]:
    """Where the weights are not at hand, those that were scanned last count as the present ones."""
    runs = _all_runs(model)
    name = runs[0].manifest.model
    served = [run for run in runs if run.manifest.settings.server]
    local = [run for run in runs if run not in served]
    present = [run for run in served if run.manifest.revision == served[0].manifest.revision]
    if local:
        now = Source(name, present_revision(name) or local[0].manifest.revision)
        present += [run for run in local if has_same_files(source_of(run), now)]
    if not present:
        raise InputError(
            f"{name} has changed since it was scanned. Scan it anew (glitchprober scan {name}), "
            f"or name the run of the earlier weights: {catalog.best_first(runs)[0].name}"
        )
    return present


def find_source(model: str) -> Steps[Source]:
    """The model as it is now, under the commit of its runs if that has the same files."""
    source = yield from resolve(model)
    runs = catalog.all_runs()[0] if source.is_on_hub else []
    scanned = [source_of(run) for run in runs if run.manifest.model == source.name]
    if source in scanned:
        return source
    same = (earlier for earlier in dict.fromkeys(scanned) if has_same_files(earlier, source))
    return (yield from result_of(in_background(lambda: next(same, source))))


def _named_or_all(text: str) -> list[Run]:
    run = catalog.named_run(text)
    return [run] if run else _all_runs(text)


def _all_runs(model: str) -> list[Run]:
    runs = catalog.runs_of(model)
    if not runs:
        raise InputError(
            f"There is no run of '{model}'. Scan it first: glitchprober scan {shlex.quote(model)}. "
            "`glitchprober runs` lists the runs."
        )
    return runs
