"""One loaded model at a time. Jobs that want the same one share it."""

import gc
import time
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from glitchprober.engine.errors import InputError
from glitchprober.engine.jobs.progress import Reporter
from glitchprober.engine.model.source import Source, resolve
from glitchprober.engine.runs.folder import Run
from glitchprober.engine.settings import Settings
from glitchprober.engine.steps import Steps

if TYPE_CHECKING:
    from glitchprober.engine.model.language_model import LanguageModel


@dataclass(frozen=True)
class CachedModel:
    source: Source
    model: "LanguageModel"
    settings: Settings  # as they were when it was loaded

    def suits(self, source: Source, settings: Settings) -> bool:
        return (
            source == self.source
            and settings.dtype in (self.model.dtype, self.settings.dtype)
            and settings.device in ("auto", self.settings.device)
            and settings.max_memory in (None, self.settings.max_memory)
            and settings.stock_kernels <= self.settings.stock_kernels
        )


class ModelCache:
    def __init__(self, cached: CachedModel | None = None) -> None:
        self.cached = cached

    def load(
        self, source: Source, settings: Settings, reporter: Reporter
    ) -> Steps["LanguageModel"]:
        from glitchprober.engine.model import hardware
        from glitchprober.engine.model.loading import fetch_model

        if not self.cached or not self.cached.suits(source, settings):
            self.clear()
            read_weights = yield from fetch_model(source, settings, reporter)
            # The console may have loaded it between two of those steps.
            if not self.cached or not self.cached.suits(source, settings):
                self.cached = CachedModel(source, read_weights(), settings)
        model = self.cached.model
        model.forward.tell(reporter.note)
        reporter.stage("load", 1, 1)
        reporter.update(
            load_seconds=time.monotonic() - reporter.started,
            device=f"{' + '.join(map(hardware.describe_device, model.devices))}, {model.dtype}",
            memory=hardware.used_memory(model.device),
        )
        return model

    def load_for_run(
        self, run: Run, settings: Settings, reporter: Reporter
    ) -> Steps["LanguageModel"]:
        """The very model that the run was made with, in the run's dtype."""
        source = source_of(run)
        require_weights(run)
        if not self.cached or self.cached.source != source:
            yield from require_unchanged(run)
        settings = settings.model_copy(update={"dtype": run.manifest.dtype})
        return (yield from self.load(source, settings, reporter))

    def clear(self) -> None:
        """The model's memory is given back once no job uses it."""
        if self.cached:
            import torch

            self.cached = None
            gc.unfreeze()
            gc.collect()
            torch.cuda.empty_cache()


def source_of(run: Run) -> Source:
    return Source(run.manifest.model, run.manifest.revision)


def require_weights(run: Run) -> None:
    if run.manifest.settings.server:
        raise InputError(
            f"Run {run.name} is of a server, and this needs the weights themselves. Scan them "
            f"(glitchprober scan {run.manifest.model}), or export a ban list for the server."
        )


def require_unchanged(run: Run) -> Steps[None]:
    """A Hugging Face revision cannot change. A folder, a file or an Ollama name can."""
    source = source_of(run)
    if source.is_in_memory:
        raise InputError(
            f"Run {run.name} is of a model that was in memory. Give that model, unchanged, to the "
            "Python API, or save it and scan its folder."
        )
    if source.is_local or source.is_in_ollama:
        if source.is_local and not Path(source.name).exists():
            raise InputError(f"Run {run.name} needs its model at {source.name}. Put it back there.")
        if (yield from resolve(source.name)) != source:
            raise InputError(
                f"{source.name} has changed since run {run.name} began, and results of two models "
                f"are never mixed. Scan it anew: glitchprober scan {source.name}"
            )
