"""Signals: a hang-up takes only the screen away, and Ctrl+C or SIGTERM stops the job."""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager

STOP_SECONDS = 4  # a step that takes longer, such as loading weights, is not waited for


@contextmanager
def handling(on_stop: Callable[[], None], on_hang_up: Callable[[], None]) -> Iterator[None]:
    terminals = [descriptor for descriptor in (0, 1, 2) if os.isatty(descriptor)]

    def hang_up() -> None:
        # Reading a dead terminal spins, and writing to it fails. Files and pipes still work.
        null = os.open(os.devnull, os.O_RDWR)
        for descriptor in terminals:
            os.dup2(null, descriptor)
        os.close(null)
        on_hang_up()

    actions = {signal.SIGINT: on_stop, signal.SIGTERM: on_stop}
    if hasattr(signal, "SIGHUP"):
        actions[signal.SIGHUP] = hang_up
    before = {
        number: signal.signal(number, lambda number, _: actions[signal.Signals(number)]())
        for number in actions
    }
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
