"""JSON and JSON Lines of any size. A record is a line, or an item of an outermost array."""

import json
from collections.abc import Generator, Iterator
from typing import Any, TextIO

import ijson

from glitchprober.engine.data.passage import LONGEST_VALUE, TOO_LONG, Unreadable
from glitchprober.engine.errors import first_line

PIECE = 1 << 18  # characters; a longer line is parsed as a stream
MOST_MESSAGES = 1024

Record = tuple[int, str, Any]  # its first line, its field, and itself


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
        self._parser = ijson.parse_coro(self._events, multiple_values=True, use_float=True)
        self._array: tuple[int, str] | None = None  # the outermost one that is open: depth, field
        self._record: tuple[int, Any] | None = None  # being built: its line, and its builder
        self._messages: list[tuple[int, Any]] = []  # each with its line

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
        for field, event, value in self._events:
            self._has_begun = True
            self._depth += event.startswith("start_") - event.startswith("end_")
            if self._array is None:
                if event == "start_array":
                    self._array = self._depth, field
                elif event == "string":
                    yield self.first_line, field, value
            elif self._depth < self._array[0]:
                yield from self._conversation(self._array[1])
                self._array = None
            else:
                self._record = self._record or (line, ijson.ObjectBuilder())
                self._record[1].event(event, value)
                if self._depth == self._array[0]:
                    yield from self._item(self._record[0], self._array[1], self._record[1].value)
                    self._record = None
        self._events.clear()
        return moved_on

    def _item(self, line: int, field: str, value: Any) -> Iterator[Record]:
        """Chat messages in a row are one record, which goes through the template as a whole."""
        is_message = isinstance(value, dict) and {"role", "content"} <= value.keys()
        if not is_message or len(self._messages) == MOST_MESSAGES:
            yield from self._conversation(field)
        if is_message:
            self._messages.append((line, value))
        else:
            yield line, field, value

    def _conversation(self, field: str) -> Iterator[Record]:
        if self._messages:
            yield self._messages[0][0], field, [message for _, message in self._messages]
            self._messages = []
