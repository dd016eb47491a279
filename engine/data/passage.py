"""Text and ids as the model would get them, with the place that they came from."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from glitchprober.engine.errors import InputError

BODY = 1 << 15  # characters of a long text that are tokenized at once
MARGIN = 512  # and on each side of them, so that the cut changes no token
LONGEST_VALUE = 1 << 28
SURROGATE = re.compile("[\ud800-\udfff]")
KEY = "(a key)"  # ends the field of an object's key
TOO_LONG = "a value has more than 268 million characters, the limit"


class Passage(NamedTuple):
    line: int
    field: str | None  # None in plain text, where lines are counted within the passage
    text: str
    start: int = 0  # only tokens that begin in text[start:end] count
    end: int = LONGEST_VALUE

    @property
    def is_key(self) -> bool:
        return self.field is not None and self.field.endswith(KEY)


class TokenIds(NamedTuple):
    """Data that is tokenized already."""

    line: int
    field: str
    ids: list[int]


class Marker(NamedTuple):
    """A token that frames turns, spelled out within a message's own text."""

    line: int
    field: str
    id: int
    text: str  # of the message
    start: int
    end: int


Item = Passage | TokenIds | Marker


class Unreadable(InputError):
    def __init__(self, line: int | None, cause: str) -> None:
        super().__init__(cause)
        self.line = line


def stretch(line: int, field: str | None, text: str, start: int, end: int) -> Iterator[Passage]:
    """text[start:end] in passages, each with its margins."""
    for first in range(start, end, BODY):
        last, left = min(first + BODY, end), max(first - MARGIN, 0)
        yield Passage(line, field, text[left : last + MARGIN], first - left, last - left)


def plain_text(parts: Iterable[str]) -> Iterator[Passage]:
    """`parts` are one text, cut after every BODY characters."""
    line, before, body = 1, "", ""
    for part in parts:
        if body:
            text = before + body + part[:MARGIN]
            yield Passage(line, None, text, len(before), len(before) + len(body))
            line, before = line + body.count("\n"), body[-MARGIN:]
        body = part
    if body:
        yield Passage(line, None, before + body, len(before))


def require_unicode(passage: Passage) -> None:
    bad = None if passage.text.isascii() else SURROGATE.search(passage.text)
    if bad is None:
        return
    cause = f"\\u{ord(bad[0]):04x} is half of a character, which no tokenizer takes. Remove it"
    if "\udc80" <= bad[0] <= "\udcff":  # as a bad byte is kept
        cause = "not UTF-8 text. Save it as UTF-8"
    raise Unreadable(line_of(passage, bad.start()), cause)


def line_of(passage: Passage, place: int) -> int:
    if passage.field is not None:
        return passage.line
    return passage.line + passage.text.count("\n", passage.start, place)
