"""CSV and TSV as spreadsheets and people save them."""

import csv
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any, TextIO

from glitchprober.engine.data.passage import LONGEST_VALUE, Item, Unreadable
from glitchprober.engine.data.records import Records

SAMPLE_CHARACTERS, SAMPLE_ROWS = 1 << 16, 200


def read_csv(file: TextIO, delimiters: str, records: Records) -> Iterator[Item]:
    """The header and any title are checked too, since they might be data."""
    csv.field_size_limit(LONGEST_VALUE)
    start = file.readlines(SAMPLE_CHARACTERS)
    dialect = _dialect(start, delimiters, records.fields)
    header_row, header = _header(_rows(start, dialect), records.fields)
    dialect["skipinitialspace"] = bool(header[1:]) and all(h.startswith(" ") for h in header[1:])
    names = [name.strip().strip('"') or f"column {n}" for n, name in enumerate(header, start=1)]
    wanted = [(n, name) for n, name in enumerate(names) if records.wants(name)]
    records.has_records = bool(header)
    reader, line = csv.reader(chain(start, file), **dialect, strict=True), 1
    try:
        for number, cells in enumerate(reader):
            if number <= header_row:
                if not records.fields:
                    yield from chain(*(records.items(line, "header", cell) for cell in cells))
            else:
                if any(cells[len(names) :]):
                    if records.fields:
                        raise Unreadable(line, f"{len(cells)} cells under a header of {len(names)}")
                    yield from records.items(line, "extra cells", cells[len(names) :])
                for column, name in wanted:
                    if column < len(cells):
                        yield from records.items(line, name, cells[column])
            line = reader.line_num + 1
    except csv.Error as error:
        raise Unreadable(line, f"not a valid table, often for a stray quote ({error})") from error


def _dialect(lines: list[str], delimiters: str, fields: list[str]) -> dict[str, Any]:
    """The delimiter that gives a header with the fields, and most rows the same several cells."""

    def fit(delimiter: str) -> tuple[bool, float, int]:
        rows = [row for row in _rows(lines, {"delimiter": delimiter}) if any(row)]
        width, count = (Counter(map(len, rows)).most_common(1) or [(1, 0)])[0]
        has_field = any(_names_one(row, fields) for row in rows)
        share = count / max(len(rows), 1)
        return has_field, share * (width > 1 and share >= 0.5), -delimiters.index(delimiter)

    dialect: dict[str, Any] = {"delimiter": max(delimiters, key=fit)}
    if dialect["delimiter"] == "\t":  # in which quotes are often plain characters
        try:
            list(csv.reader(lines, **dialect, strict=True))
        except csv.Error as error:
            if "end of data" not in str(error) or sum(map(len, lines)) < SAMPLE_CHARACTERS:
                dialect["quoting"] = csv.QUOTE_NONE
    return dialect


def _header(rows: list[list[str]], fields: list[str]) -> tuple[int, list[str]]:
    """The first row that names a field, or else the first that is fuller than a title."""
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
    usual = (Counter(filter(None, filled)).most_common(1) or [(0, 0)])[0][0]
    named = (n for n, row in enumerate(rows) if _names_one(row, fields))
    full = (n for n, count in enumerate(filled) if count > usual / 2)
    number = next(chain(named, full), None)
    return (0, []) if number is None else (number, rows[number])


def _names_one(row: list[str], fields: list[str]) -> bool:
    return any(cell.strip().casefold() == name.casefold() for cell in row for name in fields)


def _rows(lines: list[str], dialect: dict[str, Any]) -> list[list[str]]:
    return list(islice(csv.reader(lines, **dialect), SAMPLE_ROWS))
