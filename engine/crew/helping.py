"""A process that takes blocks from the leader, and stores them in the leader's run."""

import os
import sys
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

from torch.distributed import DistError

from engine.crew.board import Board, file_board, on_card, torchrun_board
from engine.detect import launch
from engine.errors import first_line
from engine.residence import model_for
from engine.runs.folder import Run
from engine.steps import Steps, in_background
from engine.worker import Engine, Job


def help_under_torchrun(job: Job) -> Steps[None]:
    with suppress(DistError):  # the store may go with the leader
        yield from _help(torchrun_board(), int(os.environ["LOCAL_RANK"]), job)


def _help(board: Board, card: int, job: Job) -> Steps[None]:
    try:
        with closing(_follow_orders(board, card, job)) as steps:
            for _ in steps:
                if board.is_closed:
                    return
                yield
    except Exception as error:
        board.report_failure(f"The worker for card {card} failed: {first_line(error)}")
        raise


def _follow_orders(board: Board, card: int, job: Job) -> Steps[None]:
    while True:
        order = yield from board.next_order()
        settings = on_card(order.settings, card)
        if not order.run:
            yield from model_for(order.source, settings, job)
        elif order.blocks:
            scan = yield from launch.stored_scan(
                Run(Path(order.run)), settings, order.with_features, job
            )
            yield from scan.help_with(board.claims(order))


if __name__ == "__main__":
    worker = Engine().submit(partial(_help, file_board(sys.argv[1]), int(sys.argv[2])))
    in_background(sys.stdin.read).add_done_callback(lambda _: os._exit(0))  # the leader is gone
    worker.wait()
    os._exit(0)
