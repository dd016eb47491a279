"""Writes a run to a file, for programs or for people."""

import codecs
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, Literal, get_args

from glitchprober.engine.errors import InputError
from glitchprober.engine.runs.export import write_csv, write_jsonl
from glitchprober.engine.runs.folder import replacing
from glitchprober.engine.runs.results import Results
from glitchprober.gp_tui.report.html import write_html
from glitchprober.gp_tui.report.markdown import write_markdown
from glitchprober.profiles.reading import typed_path

Format = Literal["jsonl", "csv", "md", "html"]
WRITERS: dict[str, Callable[[Results, BinaryIO], None]] = dict(
    zip(get_args(Format), (write_jsonl, write_csv, write_markdown, write_html), strict=True)
)
OTHER_ENDINGS = {"": "jsonl", "json": "jsonl", "ndjson": "jsonl", "markdown": "md", "htm": "html"}


def save(results: Results, path: Path, format_: Format | None = None) -> Path:
    """Whole or not at all. Without a format, the file's ending decides."""
    path, ending = typed_path(path), path.suffix.lower().lstrip(".")
    write = WRITERS.get(format_ or OTHER_ENDINGS.get(ending, ending))
    if write is None:
        formats = ", ".join(f".{name}" for name in WRITERS)
        raise InputError(f"There is no format .{ending}. End the name with one of {formats}.")
    is_stream = path.exists() and not path.is_file()  # such as /dev/stdout or a named pipe
    try:
        with path.open("wb") if is_stream else replacing(path.resolve()) as file:
            if write is write_csv:  # without the mark, Excel reads a file as Windows-1252
                file.write(codecs.BOM_UTF8)
            write(results, file)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from error
    return path
