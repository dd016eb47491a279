"""The installed command on a real pseudo-terminal."""

import fcntl
import os
import pty
import re
import signal
import struct
import subprocess
import termios
import threading
from contextlib import suppress

import pytest

from tests.helpers import COMMAND, wait_until

SLOW = ("--block-size", "1", "--strategy", "exhaustive")


class Terminal:
    def __init__(self, *arguments):
        self.master, slave = pty.openpty()
        fcntl.ioctl(slave, termios.TIOCSWINSZ, struct.pack("HHHH", 24, 80, 0, 0))
        self.process = subprocess.Popen(
            [COMMAND, *map(str, arguments)],
            preexec_fn=lambda: os.login_tty(slave),
            pass_fds=[slave],
            env=os.environ | {"TERM": "xterm-256color"},
        )
        os.close(slave)
        os.set_blocking(self.master, False)
        self.output, self._is_open = b"", True
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        while self._is_open:
            with suppress(OSError):
                self.output += os.read(self.master, 65536)
            threading.Event().wait(0.005)

    def shows(self, text):
        wait_until(lambda: text.encode() in re.sub(rb"\x1b\[[0-9;?]*[a-zA-Z]", b"", self.output))

    def type(self, keys):
        os.write(self.master, keys.encode())

    def hang_up(self):
        self._is_open = False
        self._reader.join()
        os.close(self.master)


@pytest.fixture
def terminal():
    opened = []
    yield lambda *arguments: opened.append(Terminal(*arguments)) or opened[-1]
    for each in opened:
        each.process.kill()
        each.process.wait()
        with suppress(OSError):
            each.hang_up()


@pytest.mark.parametrize("command", [(), ("scan",)], ids=["app", "scan"])
def test_a_scan_outlives_a_hang_up_and_a_second_terminal_sees_it_finish(
    cli, copier, terminal, command
):
    first = terminal(*command, copier.folder, *SLOW)
    first.shows("Screening")
    first.hang_up()
    first.process.send_signal(signal.SIGSTOP)  # so that it cannot finish before it is watched
    assert cli.json("runs")[0]["state"] == "running"
    second = terminal(copier.folder, *SLOW)
    second.shows("watching")
    first.process.send_signal(signal.SIGCONT)
    second.shows("finished")
    assert first.process.wait(60) == 0
    second.type("q")
    assert second.process.wait(60) == 0
    assert cli.json("runs")[0]["counts"]["unchecked"] == 0


def test_quitting_can_leave_the_scan_running(cli, copier, terminal):
    app = terminal(copier.folder, *SLOW)
    app.shows("Pause")
    app.type("q")
    app.shows("Keep it running")
    app.type("\r")
    assert app.process.wait(60) == 0
    wait_until(lambda: [run["state"] for run in cli.json("runs")] == ["finished"])


def test_no_escape_sequence_of_a_token_reaches_the_terminal(finished_run, terminal):
    app = terminal(finished_run)
    app.shows(r'"\x1b[2J"')
    assert b"\x1b[2J" not in app.output and "\u202e".encode() not in app.output
