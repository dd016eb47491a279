"""The command line. Each command parses, calls the engine, and prints."""

import difflib
import gc
import io
import logging
import os
import sys
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import typer
from typer.core import TyperGroup

from glitchprober.engine.errors import InputError, first_line
from glitchprober.engine.model.source import in_ollama
from glitchprober.gp_tui.cli import (
    check,
    compare,
    delete,
    doctor,
    evaluate,
    export,
    fix,
    open_app,
    resume,
    runs,
    scan,
    stop,
    study,
    try_token,
)
from glitchprober.gp_tui.cli.help_page import GroupedCommand
from glitchprober.gp_tui.cli.options import Command
from glitchprober.gp_tui.cli.output import ExitCode, complain
from glitchprober.profiles.reading import ProfileError

COMMANDS: dict[str, Command] = {
    "open": open_app.open_app,
    "scan": scan.scan,
    "doctor": doctor.doctor,
    "resume": resume.resume,
    "stop": stop.stop,
    "fix": fix.fix,
    "try": try_token.try_token,
    "runs": runs.runs,
    "export": export.export,
    "check": check.check,
    "compare": compare.compare,
    "study": study.study,
    "evaluate": evaluate.evaluate,
    "delete": delete.delete,
}
OWN_OPTIONS = ("--help", "-h", "--install-completion", "--show-completion")


class Commands(TyperGroup):
    """Left to itself, a crash or a closed pipe would exit with 1, which means a finding."""

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except (InputError, ProfileError) as error:
            message, code = str(error), ExitCode.BAD_INPUT
        except OSError as error:
            message = f"{error.strerror}: {os.fspath(error.filename or 'output')}."
            code = ExitCode.FAILED
        except BaseException as error:  # a panic in a Rust library is no Exception
            is_typers_own = type(error).__module__.startswith(("typer", "click"))
            if is_typers_own or isinstance(error, KeyboardInterrupt | SystemExit):
                raise
            message, code = f"{type(error).__name__}: {first_line(error)}", ExitCode.FAILED
        with suppress(OSError):
            complain(message)
        raise typer.Exit(code)


cli = typer.Typer(
    cls=Commands,
    help="Finds and repairs the tokens that a language model cannot handle.\n\n"
    "`glitchprober [MODEL or RUN]` opens the app, and starts, resumes or watches that scan. "
    "`glitchprober COMMAND --help` has examples.",
    context_settings={"help_option_names": ["--help", "-h"]},
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for name, command in COMMANDS.items():
    cli.command(name, cls=GroupedCommand)(command)


def main() -> None:
    # The libraries' warnings and progress bars would be written over ours.
    logging.disable(logging.WARNING)
    gc.set_threshold(100_000)  # importing torch otherwise sets off a second of collections
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    for stream in (sys.stdout, sys.stderr):  # its encoding may lack a token's characters
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        execute(sys.argv[1:])
    except SystemExit as ending:
        if "torch" not in sys.modules or not isinstance(ending.code, int):
            raise
        # All work is on disk. A thread that is still inside torch would abort a normal exit.
        with suppress(OSError):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(ending.code)


def execute(arguments: list[str]) -> None:
    if arguments == ["--version"]:
        typer.echo(f"glitchprober {version('glitchprober')}")
        return
    if not arguments or arguments[0] not in (*COMMANDS, *OWN_OPTIONS):
        if arguments and (meant := _mistyped_command(arguments)):
            complain(f"There is no command '{arguments[0]}'. Did you mean: glitchprober {meant}")
            sys.exit(ExitCode.BAD_INPUT)
        arguments = ["open", *arguments]
    cli(arguments, prog_name="glitchprober")


def _mistyped_command(arguments: list[str]) -> str | None:
    """The app takes one name, so a word with another after it is meant as a command."""
    word = arguments[0]
    has_second = len(arguments) > 1 and not arguments[1].startswith("-")
    close = difflib.get_close_matches(word, COMMANDS, 1, 0.4 if has_second else 0.75)
    if not close or word.startswith("-") or Path(word).exists() or "/" in word:
        return None
    return close[0] if has_second or not in_ollama(word) else None
