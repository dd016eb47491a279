"""The engine holds one model at a time, and jobs that want the same one share it."""

import gc
import time
from pathlib import Path

import torch

from engine.errors import InputError
from engine.held import Resident
from engine.model import hardware
from engine.model.loading import LanguageModel, fetch_model
from engine.model.source import Source, resolve
from engine.runs.folder import Run
from engine.settings import Settings
from engine.steps import Steps
from engine.worker import Job


def model_for(source: Source, settings: Settings, job: Job) -> Steps[LanguageModel]:
    def find() -> LanguageModel | None:
        if not (held := job.held.resident) or held.source != source:
            return None
        fits = (
            settings.dtype in (held.model.dtype, held.asked.dtype)
            and settings.device in ("auto", held.asked.device)
            and settings.max_memory in (None, held.asked.max_memory)
        )
        return held.model if fits else None

    if (model := find()) is None:
        release(job)
        load = yield from fetch_model(source, settings, job)
        if (model := find()) is None:  # the console may have loaded it between two steps
            model = load()
            job.held.resident = Resident(source, model, settings)
    job.stage("load", 1, 1)
    job.update(
        load_seconds=time.monotonic() - job.started,
        device=f"{' + '.join(map(hardware.describe_device, model.devices))}, {model.dtype}",
        memory=hardware.used_memory(model.device),
    )
    return model


def model_of(run: Run, settings: Settings, job: Job) -> Steps[LanguageModel]:
    """The very model that the run was made with, in the run's dtype."""
    manifest = run.manifest
    source = Source(manifest.model, manifest.revision)
    if not job.held.resident or job.held.resident.source != source:
        yield from require_unchanged(run)
    return (
        yield from model_for(source, settings.model_copy(update={"dtype": manifest.dtype}), job)
    )


def require_unchanged(run: Run) -> Steps[None]:
    """A Hugging Face revision cannot change. A folder can."""
    source = Source(run.manifest.model, run.manifest.revision)
    if source.is_folder:
        if not Path(source.name).is_dir():
            raise InputError(f"Run {run.name} needs its model at {source.name}. Put it back there.")
        if (yield from resolve(source.name)) != source:
            raise InputError(
                f"{source.name} has changed since run {run.name} began, and results of two models "
                f"are never mixed. Scan it anew: glitchprober scan {source.name}"
            )


def release(job: Job) -> None:
    """Lets go of the model, and gives its memory back once no job uses it."""
    if job.held.resident:
        job.held.resident = None
        gc.unfreeze()
        gc.collect()
        torch.cuda.empty_cache()
