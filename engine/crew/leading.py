"""The leader's side: starts the other processes if torchrun has not, and deals them blocks."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from engine.crew import torchrun_rank
from engine.crew.board import WAIT_SECONDS, Board, Order, file_board, on_card, torchrun_board
from engine.detect.scan import Crew
from engine.errors import InputError, JobError
from engine.model.source import Source
from engine.runs.folder import Run
from engine.settings import Settings
from engine.steps import Steps


class _Team(Crew):
    def __init__(self, board: Board, first: Order, helpers: list[subprocess.Popen[bytes]]) -> None:
        self._board, self._order, self._helpers = board, first, helpers
        board.post(first)

    def execution(self, settings: Settings) -> Settings:
        return on_card(settings, 0)

    def deal(self, run: Run, blocks: list[int], with_features: bool) -> Iterator[int]:
        changes = {"run": str(run.path), "blocks": blocks, "with_features": with_features}
        self._order = self._order.model_copy(update=changes)
        self._board.post(self._order)
        return self._board.claims(self._order)

    def gather(self) -> Steps[None]:
        while not self._board.is_done(self._order):
            for rank, helper in enumerate(self._helpers, start=1):
                if helper.poll():  # one that could say why has done so, and ended with 0
                    raise JobError(f"Worker {rank} ended with code {helper.returncode}. Resume.")
            time.sleep(WAIT_SECONDS)
            yield


@contextmanager
def crew_for(source: Source, settings: Settings) -> Iterator[Crew]:
    first = Order(source=source, settings=settings)
    if settings.strategy == "hunter":  # each block waits on the one before
        yield Crew()
    elif torchrun_rank() is not None:
        yield _Team(torchrun_board(), first, [])
    elif settings.gpus == 1:
        yield Crew()
    else:
        _require_cards(settings)
        with tempfile.TemporaryDirectory() as folder, ExitStack() as running:
            path, helpers = f"{folder}/board", []
            for rank in range(1, settings.gpus):
                helpers.append(running.enter_context(_start_helper(path, rank, settings.gpus)))
                running.callback(helpers[-1].kill)
            yield _Team(file_board(path), first, helpers)


def _require_cards(settings: Settings) -> None:
    cards = torch.cuda.device_count()
    if settings.device in ("auto", "cuda") and cards < settings.gpus:
        raise InputError(
            f"--gpus {settings.gpus} needs as many CUDA cards, and this machine has {cards}. "
            "Ask for fewer, or name one --device for all the workers."
        )


def _start_helper(board: str, rank: int, count: int) -> subprocess.Popen[bytes]:
    # -P keeps the current folder off the path: it may hold someone else's `engine`.
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "engine.crew.helping", board, str(rank)],
        stdin=subprocess.PIPE,  # which closes when this process ends, however it ends
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // count))},
        start_new_session=True,  # out of reach of the terminal's Ctrl+C and hang-up
    )
