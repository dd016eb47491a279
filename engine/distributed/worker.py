"""A process that takes blocks from the leader, and stores them in the leader's run."""

import os
import sys
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

from torch.distributed import DistError

from glitchprober.engine.detect import launch
from glitchprober.engine.distributed.work_queue import (
    WorkQueue,
    file_queue,
    on_card,
    torchrun_queue,
)
from glitchprober.engine.errors import first_line
from glitchprober.engine.jobs.job import Job
from glitchprober.engine.jobs.scheduler import Scheduler
from glitchprober.engine.runs.folder import Run
from glitchprober.engine.steps import Steps, in_background


def help_under_torchrun(job: Job) -> Steps[None]:
    with suppress(DistError):  # the store may go with the leader
        yield from _help(torchrun_queue(), int(os.environ["LOCAL_RANK"]), job)


def _help(queue: WorkQueue, card: int, job: Job) -> Steps[None]:
    try:
        with closing(_follow_orders(queue, card, job)) as steps:
            for _ in steps:
                if queue.is_closed:
                    return
                yield
    except Exception as error:
        queue.report_failure(f"The worker for card {card} failed: {first_line(error)}")
        raise


def _follow_orders(queue: WorkQueue, card: int, job: Job) -> Steps[None]:
    while True:
        order = yield from queue.next_order()
        settings = on_card(order.settings, card)
        if not order.run:
            yield from job.models.load(order.source, settings, job)
        elif order.blocks:
            scan = yield from launch.stored_scan(
                Run(Path(order.run)), settings, order.with_features, job
            )
            yield from scan.help_with(queue.claims(order))


if __name__ == "__main__":
    job = Scheduler().submit(partial(_help, file_queue(sys.argv[1]), int(sys.argv[2])))
    in_background(sys.stdin.read).add_done_callback(lambda _: os._exit(0))  # the leader is gone
    job.wait()
    os._exit(0)
