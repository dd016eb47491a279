"""The installed command on a real pseudo-terminal."""

import os
import re
import termios
from contextlib import suppress
from functools import partial

import pytest

from tests.forked import Forked, hold_scan
from tests.helpers import wait_until
from tests.terminal import Terminal

SMALL = ("--block-size", "8", "--strategy", "exhaustive", "--ids", "200-299")


class HeldTerminal(Terminal):
    """A scan in it waits at the gate."""

    def __init__(self, gate, *arguments):
        self._gate = gate
        super().__init__(*arguments)

    def _start(self, arguments, variables):
        return Forked(
            *arguments, prepare=partial(log_in, os.ttyname(self.slave), self._gate), **variables
        )


def log_in(device, gate):
    os.login_tty(os.open(device, os.O_RDWR))
    hold_scan(gate)


@pytest.fixture
def terminal(gate):
    opened = []

    def open_terminal(*arguments, held=False, **variables):
        opened.append(HeldTerminal(gate, *arguments) if held else Terminal(*arguments, **variables))
        return opened[-1]

    yield open_terminal
    for each in opened:
        each.process.kill()
        each.process.wait()
        with suppress(OSError):
            each.hang_up()


@pytest.mark.parametrize("command", [(), ("scan",)], ids=["app", "scan"])
def test_a_scan_outlives_a_hang_up_and_a_second_terminal_sees_it_finish(
    cli, copier, terminal, gate, command
):
    first = terminal(*command, copier.folder, *SMALL, held=True)
    first.shows("Screening")
    first.hang_up()
    assert cli.json("runs")[0]["state"] == "running"
    second = terminal(copier.folder, *SMALL)
    second.shows("watching")
    gate.unlink()
    second.shows("finished")
    assert first.process.wait(60) == 0
    second.type("q")
    assert second.process.wait(60) == 0
    assert cli.json("runs")[0]["state"] == "finished"


def test_quitting_can_leave_the_scan_running(cli, copier, terminal):
    app = terminal(copier.folder, *SMALL, held=True)
    app.shows("Pause")
    app.type("q")
    app.shows("Keep it running")
    app.type("\r")
    assert app.process.wait(60) == 0
    wait_until(lambda: [run["state"] for run in cli.json("runs")] == ["finished"])


def test_keys_that_arrive_together_act_in_order(finished_run, terminal):
    app = terminal(finished_run, held=True)
    app.shows("untrained")
    app.type("5quip\x15 peoq\x7fple\r")  # Ctrl+U and Backspace; q alone would quit
    app.shows('" people"')
    assert app.process.wait(0) is None


def test_no_escape_sequence_of_a_token_reaches_the_terminal(finished_run, terminal):
    app = terminal(finished_run)
    app.shows("untrained")
    app.type("4")
    app.shows(r'"\x1b[2J"')
    assert b"\x1b[2J" not in app.output and "\u202e".encode() not in app.output


@pytest.mark.parametrize("command", [(), ("scan",)], ids=["app", "scan"])
def test_a_stalled_terminal_does_not_hold_the_scan_up(cli, copier, terminal, gate, command):
    stalled = terminal(*command, copier.folder, *SMALL, "--block-size", "1", held=True)
    stalled.shows("Screening")
    termios.tcflow(stalled.slave, termios.TCOOFF)  # as Ctrl+S does: every write blocks
    gate.unlink()
    wait_until(lambda: [run["state"] for run in cli.json("runs")] == ["finished"])
    assert b"finished" not in stalled.output


def test_an_idle_app_sends_nothing_and_colour_follows_the_terminal(finished_run, terminal):
    plain = terminal(finished_run, NO_COLOR="1", COLORTERM="")
    sixteen = terminal(finished_run, TERM="xterm", COLORTERM="")
    for app in (plain, sixteen):
        app.shows("untrained")
        app.type("5")  # a text field, whose cursor could blink
        app.shows("Original")
    wait_until(lambda: plain.is_silent_for(1.5), patience=15)
    colours = rb"[\[;][34]8;5;([0-9]+)"  # of the palette of 256
    greys = {16, 59, 102, 145, 188, *range(231, 256)}
    assert set(map(int, re.findall(colours, plain.output))) <= greys
    assert not re.search(rb"[\[;][34]8;[25];", sixteen.output)
