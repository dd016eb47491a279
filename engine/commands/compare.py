"""Adds to a comparison of two runs the drift of their models' rows, where those are at hand."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from glitchprober.engine.commands.existing import Typed, execution_settings
from glitchprober.engine.commands.in_memory import with_model
from glitchprober.engine.errors import InputError
from glitchprober.engine.jobs.job import Job
from glitchprober.engine.jobs.model_cache import source_of
from glitchprober.engine.model.source import InMemory, Source, is_at_hand
from glitchprober.engine.records.drift import Drift
from glitchprober.engine.runs.comparison import Comparison, drift_record
from glitchprober.engine.runs.folder import Run
from glitchprober.engine.settings import Settings
from glitchprober.engine.steps import Steps

if TYPE_CHECKING:
    from glitchprober.engine.model.embeddings import Embeddings
    from glitchprober.engine.model.language_model import LanguageModel

T = TypeVar("T")


def add_drift(
    comparison: Comparison,
    execution: Typed,
    in_memory: tuple[InMemory | None, InMemory | None],
    job: Job,
) -> Steps[None]:
    """Or else says why there is none. It is measured once, and kept with the second run."""
    runs = comparison.first.run, comparison.second.run
    if comparison.drift is not None:
        return
    # The device that made a run may be one of another machine.
    settings = [execution_settings(run, {"device": "auto", **execution}) for run in runs]
    for run, given in zip(runs, in_memory, strict=True):
        if run.manifest.settings.server:
            comparison.why_no_drift = "A server shows no weights."
            return
        if not given and not is_at_hand(source_of(run)):
            comparison.why_no_drift = f"The weights of {run.manifest.model} are not at hand."
            return
    job.stage("load")
    yield
    try:
        earlier = yield from _using(runs[0], in_memory[0], settings[0], job, _embeddings)
        measure = partial(_measure, comparison, earlier, job)
        comparison.drift = yield from _using(runs[1], in_memory[1], settings[1], job, measure)
    except InputError as error:
        comparison.why_no_drift = str(error)
        return
    with suppress(OSError):  # a run may be read-only
        runs[1].write_record(drift_record(runs[0].manifest.revision), comparison.drift)


def _using(
    run: Run,
    given: InMemory | None,
    settings: Settings,
    job: Job,
    work: Callable[["LanguageModel"], Steps[T]],
) -> Steps[T]:
    def on_model(_: Source | None = None) -> Steps[T]:
        model = yield from job.models.load_for_run(run, Settings() if given else settings, job)
        return (yield from work(model))

    return with_model(given, Settings(), on_model, job) if given else on_model()


def _embeddings(model: "LanguageModel") -> Steps["Embeddings"]:
    from glitchprober.engine.model.embeddings import Embeddings

    yield
    return Embeddings.of(model)


def _measure(
    comparison: Comparison, earlier: "Embeddings", job: Job, model: "LanguageModel"
) -> Steps[Drift]:
    from glitchprober.engine.diagnose.drift import find_drift

    if not earlier.is_related(model, earlier.matching_ids(model)):
        raise InputError("Neither model is made from the other, so their rows cannot be compared.")
    return (yield from find_drift(model, comparison.second.vocabulary, earlier, job))
