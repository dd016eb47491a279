"""Finds the server of a scan, and the run that holds its model's results."""

from typing import TYPE_CHECKING

from glitchprober.engine.errors import InputError
from glitchprober.engine.jobs.job import Job
from glitchprober.engine.runs.folder import Run
from glitchprober.engine.runs.results import Results
from glitchprober.engine.settings import Settings
from glitchprober.engine.steps import Steps

if TYPE_CHECKING:
    from glitchprober.engine.backends.server.backend import ServerBackend


def open_server(
    model: str, settings: Settings, job: Job, is_typed: bool = True
) -> Steps["ServerBackend"]:
    job.stage("load")
    yield
    from glitchprober.engine.backends.server.connecting import connect
    from glitchprober.engine.detect.strategies import STRATEGIES

    if STRATEGIES[settings.strategy].needs_weights:
        raise InputError(f"--strategy {settings.strategy} reads the weights. Leave out --server.")
    if settings.gpus > 1 or job.has_torchrun_helpers:
        raise InputError("One process can keep a server busy. Leave out --gpus and torchrun.")
    return (yield from connect(model, settings, job, is_typed))


def server_of(run: Run, settings: Settings, job: Job, is_typed: bool) -> Steps["ServerBackend"]:
    server = yield from open_server(run.manifest.model, settings, job, is_typed)
    is_same = server.source.revision == run.manifest.revision
    if not (is_same and (yield from server.is_as_scanned(Results(run)))):
        raise InputError(
            f"The server at {settings.server} runs another model than in run {run.name}, and "
            "results of two models are never mixed. Start that model again, or scan this one."
        )
    return server
