"""The installed command on a real pseudo-terminal."""

import re
import signal
import termios
from contextlib import suppress

import pytest

from tests.helpers import wait_until
from tests.terminal import Terminal

SLOW = ("--block-size", "1", "--strategy", "exhaustive", "--ids", "200-399")


@pytest.fixture
def terminal():
    opened = []
    yield (
        lambda *arguments, **variables: (
            opened.append(Terminal(*arguments, **variables)) or opened[-1]
        )
    )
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
    assert cli.json("runs")[0]["state"] == "finished"


def test_quitting_can_leave_the_scan_running(cli, copier, terminal):
    app = terminal(copier.folder, *SLOW)
    app.shows("Pause")
    app.type("q")
    app.shows("Keep it running")
    app.type("\r")
    assert app.process.wait(60) == 0
    wait_until(lambda: [run["state"] for run in cli.json("runs")] == ["finished"])


def test_keys_that_arrive_together_act_in_order(finished_run, terminal):
    app = terminal(finished_run)
    app.shows("untrained")
    app.type("5quip\x15 peoq\x7fple\r")  # Ctrl+U and Backspace; q alone would quit
    app.shows('" people"')
    assert app.process.poll() is None


def test_no_escape_sequence_of_a_token_reaches_the_terminal(finished_run, terminal):
    app = terminal(finished_run)
    app.shows("untrained")
    app.type("4")
    app.shows(r'"\x1b[2J"')
    assert b"\x1b[2J" not in app.output and "\u202e".encode() not in app.output


@pytest.mark.parametrize("command", [(), ("scan",)], ids=["app", "scan"])
def test_a_stalled_terminal_does_not_hold_the_scan_up(cli, copier, terminal, command):
    stalled = terminal(*command, copier.folder, *SLOW)
    stalled.shows("Loading")
    termios.tcflow(stalled.slave, termios.TCOOFF)  # as Ctrl+S does: every write blocks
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
