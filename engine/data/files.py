"""Opens whatever the user names, and hands it to the reader of its format."""

import gzip
import io
import os
import re
import shutil
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from glitchprober.engine.data.csv_files import read_csv
from glitchprober.engine.data.json_files import read_json
from glitchprober.engine.data.passage import BODY, Passage, Unreadable, plain_text
from glitchprober.engine.data.records import Records
from glitchprober.engine.errors import first_line
from glitchprober.engine.settings import Format
from glitchprober.profiles.reading import typed_path

SUFFIXES: dict[str, Format] = {
    ".json": "json",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".parquet": "parquet",
}
PARQUET_ROWS = 256


def files_in(name: str, complain: Callable[[OSError], None]) -> Iterator[str]:
    """The file itself, or a folder's files in order, without hidden ones."""
    if name == "-" or not (path := typed_path(name)).is_dir():
        yield name
        return
    seen = set()
    for folder, folders, files in os.walk(path, onerror=complain, followlinks=True):
        seen.add(Path(folder).resolve())
        folders[:] = sorted(
            f for f in folders if f[0] != "." and Path(folder, f).resolve() not in seen
        )
        yield from (str(Path(folder, file)) for file in sorted(files) if file[0] != ".")


def read_file(name: str, format_: Format | None, records: Records) -> Iterator[Passage]:
    try:
        with ExitStack() as stack:
            file: Any = (
                sys.stdin.buffer
                if name == "-"
                else stack.enter_context(typed_path(name).open("rb"))
            )
            if file.peek(2)[:2] == b"\x1f\x8b":
                file = io.BufferedReader(gzip.GzipFile(fileobj=file))
            format_ = format_ or _format(name, file.peek(4096))
            if format_ == "parquet":
                yield from _read_parquet(file, records)
            else:
                yield from _read_text(file, format_, records)
    except (OSError, EOFError, zlib.error) as error:
        raise Unreadable(None, getattr(error, "strerror", None) or first_line(error)) from error
    except RecursionError as error:
        raise Unreadable(None, "its values are nested too deeply") from error
    if records.fields and records.has_records and not records.found:
        raise Unreadable(None, f"it has no text in a field named {' or '.join(records.fields)}")


def _format(name: str, start: bytes) -> Format:
    """By the name's ending. A pipe has none, so there JSON is told by how it begins."""
    suffix = Path(name.lower().removesuffix(".gz")).suffix
    if suffix in SUFFIXES:
        return SUFFIXES[suffix]
    if start.startswith(b"PAR1\x15"):
        return "parquet"
    is_json = re.match(rb'(\xef\xbb\xbf)?\s*(\[\s*)*(\{\s*"|\[\s*")', start)
    return "json" if is_json and not suffix else "text"


def _read_text(file: Any, format_: Format, records: Records) -> Iterator[Passage]:
    start = file.peek(4096)[:4096]
    if start[:2] in (b"\xff\xfe", b"\xfe\xff") or 4 * start.count(0) > len(start) > 16:
        raise Unreadable(1, "not UTF-8 text. If it is UTF-16, save it as UTF-8")
    # Bad bytes are kept as surrogates, so that the message can give their line.
    text = io.TextIOWrapper(file, "utf-8-sig", "surrogateescape")
    records.has_records = format_ != "text" and bool(start.strip())
    try:
        if format_ == "text":
            yield from plain_text(iter(partial(text.read, BODY), ""))
        elif format_ in ("csv", "tsv"):
            yield from read_csv(text, "\t" if format_ == "tsv" else ",;\t|", records)
        else:
            for record in read_json(text):
                yield from records.passages(*record)
    finally:
        text.detach()


def _read_parquet(file: Any, records: Records) -> Iterator[Passage]:
    import pyarrow
    from pyarrow import parquet

    records.has_records, row = True, 0
    with tempfile.TemporaryFile() as copy:
        if not file.seekable() or isinstance(file.raw, gzip.GzipFile):  # its index is at the end
            shutil.copyfileobj(file, copy)
            file = copy
        try:
            table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            columns = [column.name for column in table.schema_arrow if "string" in str(column.type)]
            if not columns:
                raise Unreadable(None, "it has no column of text")
            for batch in table.iter_batches(PARQUET_ROWS, columns=columns, use_threads=False):
                for record in batch.to_pylist():
                    yield from records.passages(row := row + 1, "", record)
        except (pyarrow.ArrowException, UnicodeError) as error:
            raise Unreadable(
                row + 1 if row else None, f"not valid Parquet ({first_line(error)})"
            ) from error
