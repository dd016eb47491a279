"""Tells a file's format, and hands the file to that format's reader."""

import codecs
import io
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from glitchprober.engine.data.csv_files import read_csv
from glitchprober.engine.data.json_files import begins_as_json, read_json
from glitchprober.engine.data.opening import START_BYTES, opened
from glitchprober.engine.data.passage import BODY, Item, Unreadable, plain_text
from glitchprober.engine.data.records import Records
from glitchprober.engine.settings import Format

SUFFIXES: dict[str, Format] = {
    ".json": "json",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".parquet": "parquet",
    ".arrow": "arrow",
}
# Endings that say nothing of the format: compression, and the number of a part or a rotated log.
OUTER_SUFFIXES = r"(\.(gz|bz2|xz|zst|zstd|lz4|[0-9]+))+$"


def read_file(name: str, format_: Format | None, records: Records) -> Iterator[Item]:
    try:
        with opened(name) as file:
            format_ = format_ or _format(name, file.peek(START_BYTES)[:START_BYTES])
            if format_ in ("parquet", "arrow"):
                from glitchprober.engine.data.arrow_files import read_rows

                for record in read_rows(file, format_):
                    yield from records.items(*record)
            else:
                yield from _read_text(file, format_, records)
    except RecursionError as error:
        raise Unreadable(None, "its values are nested too deeply") from error
    records.require_all_read()


def _format(name: str, start: bytes) -> Format:
    """By the name's ending, or else by how the file begins."""
    suffix = Path(re.sub(OUTER_SUFFIXES, "", name.lower())).suffix
    if suffix in SUFFIXES:
        return SUFFIXES[suffix]
    if start.startswith(b"PAR1\x15"):
        return "parquet"
    if start.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
        return "arrow"
    return "json" if begins_as_json(start.removeprefix(codecs.BOM_UTF8)) else "text"


def _read_text(file: Any, format_: Format, records: Records) -> Iterator[Item]:
    start = file.peek(START_BYTES)[:START_BYTES]
    if start[:2] in (b"\xff\xfe", b"\xfe\xff") or 4 * start.count(0) > len(start) > 16:
        raise Unreadable(1, "not UTF-8 text. If it is UTF-16, save it as UTF-8")
    # Bad bytes are kept as surrogates, so that the message can give their line.
    text = io.TextIOWrapper(file, "utf-8-sig", "surrogateescape")
    try:
        if format_ == "text":
            yield from plain_text(iter(partial(text.read, BODY), ""))
        elif format_ in ("csv", "tsv"):
            yield from read_csv(text, "\t" if format_ == "tsv" else ",;\t|", records)
        else:
            for record in read_json(text):
                yield from records.items(*record)
    finally:
        text.detach()
