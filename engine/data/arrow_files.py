"""Parquet, and the Arrow files that `datasets` saves. A record is a row."""

import io
import shutil
import tempfile
from collections.abc import Iterator
from typing import Any

import pyarrow
from pyarrow import ipc, parquet

from glitchprober.engine.data.passage import Unreadable
from glitchprober.engine.errors import first_line
from glitchprober.engine.settings import Format

ROWS = 256


def read_rows(file: Any, format_: Format) -> Iterator[tuple[int, str, Any]]:
    """As JSON records are given: the row's number, no field, and the row."""
    row = 0
    try:
        for batch in _batches(file, format_):
            for start in range(0, len(batch), ROWS):
                for record in batch.slice(start, ROWS).to_pylist():
                    row += 1
                    yield row, "", record
    except (pyarrow.ArrowException, UnicodeError) as error:
        cause = f"not valid {format_.capitalize()} ({first_line(error)})"
        raise Unreadable(row + 1 if row else None, cause) from error


def _batches(file: Any, format_: Format) -> Iterator[Any]:
    if format_ == "arrow" and not file.peek(6).startswith(b"ARROW1"):
        yield from ipc.open_stream(file)
        return
    with tempfile.TemporaryFile() as copy:
        if not isinstance(file.raw, io.FileIO) or not file.seekable():  # the index is at the end
            shutil.copyfileobj(file, copy)
            file = copy
        if format_ == "arrow":
            reader = ipc.open_file(file)
            yield from map(reader.get_batch, range(reader.num_record_batches))
        else:
            table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            yield from table.iter_batches(ROWS, use_threads=False)
