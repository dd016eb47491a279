"""Results go to standard output, and messages to standard error."""

import sys
from enum import IntEnum

import orjson
import typer

from glitchprober.engine.escapes import printable
from glitchprober.engine.runs.export import terminal_safe_json


class ExitCode(IntEnum):
    DONE = 0
    FOUND = 1
    BAD_INPUT = 2
    FAILED = 3
    INTERRUPTED = 130


def say(message: str) -> None:
    typer.echo(printable(message), err=True)


def complain(message: str) -> None:
    say(f"Error: {message}")


def print_json(value: object) -> None:
    sys.stdout.buffer.write(terminal_safe_json(orjson.dumps(value)) + b"\n")
    sys.stdout.flush()
