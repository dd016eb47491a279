"""JSON and JSON Lines of any size. A record is a line, or an item of an outermost array."""

import json
import re
from collections.abc import Generator, Iterator
from typing import Any, TextIO

import ijson

from glitchprober.engine.data.chat import is_message
from glitchprober.engine.data.passage import LONGEST_VALUE, TOO_LONG, Unreadable
from glitchprober.engine.data.records import is_whole_number
from glitchprober.engine.errors import first_line

PIECE = 1 << 18  # characters; a longer line is parsed as a stream
MOST_IN_A_ROW = 1024  # messages or ids that make one record
DEEPEST = 200

Record = tuple[int, str, Any]  # its first line, its field, and itself


def begins_as_json(start: bytes) -> bool:
    """Whether a file that begins so holds JSON objects or arrays, and no prose that looks alike."""
    if not re.match(rb'\s*(\[\s*)*(\{\s*"|\[\s*")', start):
        return False
    try:
        parser = ijson.basic_parse_coro(ijson.sendable_list(), multiple_values=True)
        parser.send(re.sub(rb"NaN|Infinity", b"0", start))
    except (ijson.JSONError, UnicodeError):
        return False
    return True


def read_json(file: TextIO) -> Iterator[Record]:
    line, size, document = 1, PIECE, None
    while piece := file.readline(size):
        if document is None and not piece.isspace():
            try:
                if len(piece) == size:
                    raise ValueError("only a part of the line")
                yield line, "", json.loads(piece)
            except (ValueError, RecursionError):
                document = _Document(line)
        if document:
            moved_on = yield from document.feed(piece, line)
            # The parser reads an unfinished string again with every piece.
            size = PIECE if moved_on or piece[-1] == "\n" else 2 * size
            if size > LONGEST_VALUE:
                raise Unreadable(line, TOO_LONG)
            document = None if document.is_complete and piece[-1] == "\n" else document
        line += piece[-1] == "\n"
    if document and not document.is_complete:
        raise Unreadable(document.first_line, "the JSON value that begins here never ends")


class _Document:
    """Values that span lines, or that share a very long one."""

    def __init__(self, first_line: int) -> None:
        self.first_line, self._depth, self._has_begun = first_line, 0, False
        self._events = ijson.sendable_list()
        self._parser = ijson.basic_parse_coro(self._events, multiple_values=True, use_float=True)
        self._keys: list[str] = []  # of the objects around the outermost array
        self._array: tuple[int, str] | None = None  # the outermost one that is open: depth, field
        self._record: tuple[int, Any] | None = None  # being built: its line, and its builder
        self._row: list[tuple[int, Any]] = []  # messages or ids, each with its line

    @property
    def is_complete(self) -> bool:
        return self._has_begun and not self._depth

    def feed(self, piece: str, line: int) -> Generator[Record, None, bool]:
        """Says whether the parser got any further."""
        try:
            self._parser.send(piece.encode("utf-8", "surrogateescape"))
        except (ijson.JSONError, UnicodeError) as error:
            said = error.args[0]
            cause = first_line(
                ValueError(said.decode("ascii", "ignore") if isinstance(said, bytes) else error)
            )
            began = f" in the value from line {self.first_line}" * (line != self.first_line)
            raise Unreadable(line, f"not valid JSON{began} ({cause.rstrip('.')})") from error
        moved_on = bool(self._events)
        for event, value in self._events:
            self._has_begun = True
            self._depth += event.startswith("start_") - event.startswith("end_")
            if self._depth > DEEPEST:
                raise Unreadable(line, "its values are nested too deeply")
            if self._array is None:
                yield from self._outside_arrays(event, value)
            elif self._depth < self._array[0]:
                yield from self._end_row(self._array[1])
                self._array = None
            else:
                self._record = self._record or (line, ijson.ObjectBuilder())
                self._record[1].event(event, value)
                if self._depth == self._array[0]:
                    yield from self._item(self._record[0], self._array[1], self._record[1].value)
                    self._record = None
        self._events.clear()
        return moved_on

    def _outside_arrays(self, event: str, value: Any) -> Iterator[Record]:
        if event == "map_key":
            del self._keys[self._depth - 1 :]
            yield self.first_line, ".".join(self._keys), {value: None}
            self._keys.append(value)
        elif event == "start_array":
            self._array = self._depth, ".".join(self._keys[: self._depth - 1])
        elif event == "string":
            yield self.first_line, ".".join(self._keys[: self._depth]), value

    def _item(self, line: int, field: str, value: Any) -> Iterator[Record]:
        """Chat messages in a row are one record, which goes through the template as a whole."""
        is_part = is_message(value) or is_whole_number(value)
        if not is_part or len(self._row) == MOST_IN_A_ROW:
            yield from self._end_row(field)
        if is_part:
            self._row.append((line, value))
        else:
            yield line, field, value

    def _end_row(self, field: str) -> Iterator[Record]:
        if self._row:
            yield self._row[0][0], field, [value for _, value in self._row]
            self._row = []
