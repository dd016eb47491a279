"""Writes a run to a file, for programs or for people."""

import codecs
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import BinaryIO, Literal

from glitchprober.engine.errors import InputError
from glitchprober.engine.runs.export import write_csv, write_jsonl
from glitchprober.engine.runs.folder import replacing
from glitchprober.engine.runs.results import Results
from glitchprober.gp_tui.report import contents
from glitchprober.gp_tui.report.html import write_html
from glitchprober.gp_tui.report.markdown import write_markdown
from glitchprober.profiles.reading import typed_path

Format = Literal["jsonl", "csv", "md", "html", "suppress-tokens", "logit-bias"]
Write = Callable[[BinaryIO], object]
REPORT_WRITERS = {"md": write_markdown, "html": write_html}
WRITERS: dict[str, Callable[[Results, BinaryIO], None]] = {
    "jsonl": write_jsonl,
    "csv": write_csv,
    "md": lambda results, file: write_markdown(contents.of_scan(results), file),
    "html": lambda results, file: write_html(contents.of_scan(results), file),
}
OTHER_ENDINGS = {"": "jsonl", "json": "jsonl", "ndjson": "jsonl", "markdown": "md", "htm": "html"}


def format_of(path: Path, known: Collection[str] = WRITERS) -> str:
    ending = path.suffix.lower().lstrip(".")
    format_ = OTHER_ENDINGS.get(ending, ending)
    if format_ not in known:
        formats = ", ".join(f".{name}" for name in known)
        raise InputError(f"There is no format .{ending}. End the name with one of {formats}.")
    return format_


def save(results: Results, path: Path, format_: str | None = None) -> Path:
    """Without a format, the file's ending decides."""
    format_ = format_ or format_of(path)

    def write(file: BinaryIO) -> None:
        if format_ == "csv":  # without the mark, Excel reads a file as Windows-1252
            file.write(codecs.BOM_UTF8)
        WRITERS[format_](results, file)

    return write_file(path, write)


def require_report_name(path: Path | None) -> None:
    """For a command that has work to do first."""
    if path and format_of(path, REPORT_WRITERS) and not typed_path(path).parent.is_dir():
        raise InputError(f"Cannot write {path}: there is no such folder.")


def save_report(report: contents.Report, path: Path) -> None:
    write_file(path, partial(REPORT_WRITERS[format_of(path, REPORT_WRITERS)], report))


def write_file(path: Path, write: Write) -> Path:
    """Whole or not at all."""
    path = typed_path(path)
    is_stream = path.exists() and not path.is_file()  # such as /dev/stdout or a named pipe
    try:
        with path.open("wb") if is_stream else replacing(path.resolve()) as file:
            write(file)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from error
    return path
