"""The leader's side: starts the other processes if torchrun has not, and deals them blocks."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from glitchprober.engine.detect.scan import Workers
from glitchprober.engine.detect.strategies import STRATEGIES
from glitchprober.engine.distributed.work_queue import (
    WAIT_SECONDS,
    WorkOrder,
    WorkQueue,
    file_queue,
    on_card,
    torchrun_queue,
)
from glitchprober.engine.errors import InputError, JobError
from glitchprober.engine.model.source import Source
from glitchprober.engine.runs.folder import Run
from glitchprober.engine.settings import Settings
from glitchprober.engine.steps import Steps


class _Leader(Workers):
    def __init__(
        self, queue: WorkQueue, first: WorkOrder, helpers: list[subprocess.Popen[bytes]]
    ) -> None:
        self._queue, self._order, self._helpers = queue, first, helpers
        queue.post(first)

    def execution(self, settings: Settings) -> Settings:
        return on_card(settings, 0)

    def deal(self, run: Run, blocks: list[int], with_features: bool) -> Iterator[int]:
        changes = {"run": str(run.path), "blocks": blocks, "with_features": with_features}
        self._order = self._order.model_copy(update=changes)
        self._queue.post(self._order)
        return self._queue.claims(self._order)

    def gather(self) -> Steps[None]:
        while not self._queue.is_done(self._order):
            for rank, helper in enumerate(self._helpers, start=1):
                if helper.poll():  # one that could say why has done so, and ended with 0
                    raise JobError(f"Worker {rank} ended with code {helper.returncode}. Resume.")
            time.sleep(WAIT_SECONDS)
            yield


@contextmanager
def workers_for(source: Source, settings: Settings, under_torchrun: bool) -> Iterator[Workers]:
    first = WorkOrder(source=source, settings=settings)
    if STRATEGIES[settings.strategy].search:  # each block waits on the one before
        yield Workers()
    elif under_torchrun:
        yield _Leader(torchrun_queue(), first, [])
    elif settings.gpus == 1:
        yield Workers()
    else:
        _require_cards(settings)
        with tempfile.TemporaryDirectory() as folder, ExitStack() as running:
            path, helpers = f"{folder}/queue", []
            for rank in range(1, settings.gpus):
                helpers.append(running.enter_context(_start_helper(path, rank, settings.gpus)))
                running.callback(helpers[-1].kill)
            yield _Leader(file_queue(path), first, helpers)


def _require_cards(settings: Settings) -> None:
    cards = torch.cuda.device_count()
    if settings.device in ("auto", "cuda") and cards < settings.gpus:
        raise InputError(
            f"--gpus {settings.gpus} needs as many CUDA cards, and this machine has {cards}. "
            "Ask for fewer, or name one --device for all the workers."
        )


def _start_helper(queue: str, rank: int, count: int) -> subprocess.Popen[bytes]:
    # -P keeps the current folder off the path: its files must not replace a library.
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "glitchprober.engine.distributed.worker", queue, str(rank)],
        stdin=subprocess.PIPE,  # which closes when this process ends, however it ends
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // count))},
        start_new_session=True,  # out of reach of the terminal's Ctrl+C and hang-up
    )
