"""What the processes of a scan tell each other, through a store of torch.distributed."""

import os
import time
from collections.abc import Iterator
from functools import cache

import torch
from pydantic import BaseModel
from torch.distributed import FileStore, PrefixStore, Store  # type: ignore[attr-defined]
from torch.distributed.rendezvous import rendezvous

from glitchprober.engine.errors import JobError
from glitchprober.engine.model.source import Source
from glitchprober.engine.settings import Settings
from glitchprober.engine.steps import Steps

WAIT_SECONDS = 0.02


class WorkOrder(BaseModel, frozen=True):
    """Blocks to share. The first order has none, so that all load the model at the same time."""

    source: Source
    settings: Settings
    run: str = ""
    blocks: list[int] = []
    with_features: bool = False


class WorkQueue:
    def __init__(self, store: Store) -> None:
        self._store, self._number = store, -1  # of the order at hand

    def post(self, order: WorkOrder) -> None:
        self._number += 1
        self._store.set(f"order/{self._number}", order.model_dump_json())

    def next_order(self) -> Steps[WorkOrder]:
        self._number += 1
        while not self._store.check([f"order/{self._number}"]):
            time.sleep(WAIT_SECONDS)
            yield
        return WorkOrder.model_validate_json(self._store.get(f"order/{self._number}"))

    def claims(self, order: WorkOrder) -> Iterator[int]:
        """Blocks that no other process gets. Asking for the next says that the last is stored."""
        while (place := self._store.add(f"taken/{self._number}", 1) - 1) < len(order.blocks):
            yield order.blocks[place]
            self._store.add(f"stored/{self._number}", 1)

    def is_done(self, order: WorkOrder) -> bool:
        if self._store.check(["failure"]):
            raise JobError(self._store.get("failure").decode())
        return self._store.add(f"stored/{self._number}", 0) >= len(order.blocks)

    def report_failure(self, message: str) -> None:
        self._store.set("failure", message)

    def close(self) -> None:
        self._store.set("closed", "")

    @property
    def is_closed(self) -> bool:
        return self._store.check(["closed"])


@cache
def torchrun_queue() -> WorkQueue:
    store, _, _ = next(rendezvous("env://"))
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return WorkQueue(PrefixStore(f"glitchprober/{attempt}", store))


def file_queue(path: str) -> WorkQueue:
    """For one machine. It opens no port."""
    return WorkQueue(FileStore(path, -1))


def on_card(settings: Settings, card: int) -> Settings:
    """Each process takes a card of its own, unless the user has named one device for all."""
    if settings.device in ("auto", "cuda") and torch.cuda.is_available():
        return settings.model_copy(update={"device": f"cuda:{card}"})
    return settings
