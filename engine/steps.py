"""Long work is a generator of small steps, so that whoever drives it can stop it between two."""

import threading
from collections.abc import Callable, Generator
from concurrent.futures import Future, wait
from typing import TypeAlias, TypeVar

T = TypeVar("T")
Steps: TypeAlias = Generator[None, None, T]

POLL_SECONDS = 0.1


def finish(steps: Steps[T]) -> T:
    """Takes all the steps at once."""
    while True:
        try:
            next(steps)
        except StopIteration as end:
            value: T = end.value
            return value


def in_background(work: Callable[[], T]) -> Future[T]:
    """Starts work that cannot be cut into steps. Unlike an executor's, it never delays exit."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def result_of(future: Future[T]) -> Steps[T]:
    while not wait([future], POLL_SECONDS).done:
        yield
    return future.result()
