"""What the model would get from a record of a data set: strings, ids, and rendered chats."""

import json
import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

from glitchprober.engine.data.chat import ChatFormat, Message, as_messages
from glitchprober.engine.data.passage import (
    BODY,
    KEY,
    LONGEST_VALUE,
    TOO_LONG,
    Item,
    Marker,
    Passage,
    TokenIds,
    Unreadable,
    stretch,
)
from glitchprober.engine.data.stops import StopTally

INDEX = re.compile(r"\[[0-9]+\]")
ID_FIELD = re.compile(
    r"(\b|_)((input|token|prompt|completion|response|chosen|rejected)_ids|tokens)(\[[0-9]+\])*$"
)
MOST_KEYS = 4096  # that are remembered, so that each is checked once


class Records:
    """Of one file. `fields` narrows the check to those, if there are any."""

    def __init__(self, fields: list[str], chat: ChatFormat, stops: StopTally | None = None) -> None:
        self.fields, self._chat, self._stops = fields, chat, stops
        self.found: set[str] = set()  # of `fields`
        self.has_records = False  # as plain text has not
        self._has_values = False
        self._binary_field: str | None = None
        self._keys: set[object] = set()
        self._named_by = lru_cache(4096)(self._match)

    def wants(self, field: str) -> bool:
        if not self.fields:
            return True
        names = self._named_by(field)
        self.found |= names
        return bool(names)

    def _match(self, field: str) -> set[str]:
        """`content`, `messages` and `messages.content` all name `messages[2].content`."""
        paths = f".{field}.\0.{INDEX.sub('', field)}.".casefold()
        return {name for name in self.fields if f".{name.casefold()}." in paths}

    def require_all_read(self) -> None:
        """At the end of the file."""
        if self._binary_field is not None:
            raise Unreadable(
                None,
                f"its field {self._binary_field} holds bytes that are not UTF-8 text. "
                "Name the fields to check with --field",
            )
        if self.has_records and self.fields and not self.found:
            raise Unreadable(None, f"it has no text in a field named {' or '.join(self.fields)}")
        if self.has_records and not self._has_values:
            raise Unreadable(None, "it has no text. If it holds ids, name their field with --field")

    def items(self, line: int, field: str, value: Any) -> Iterator[Item]:
        self.has_records = True
        if isinstance(value, str):
            yield from self._string(line, field, value)
        elif isinstance(value, Mapping):
            yield from self._object(line, field, value)
        elif isinstance(value, list | tuple):
            yield from self._array(line, field, value)
        elif isinstance(value, bytes) and self.wants(field):
            try:
                yield from self._string(line, field, value.decode("utf-8-sig"))
            except UnicodeDecodeError:
                self._binary_field = field
        elif getattr(value, "ndim", 0):  # an array or a tensor, from Python
            yield from self._array(line, field, value.tolist())

    def _string(self, line: int, field: str, text: str) -> Iterator[Item]:
        if len(text) > LONGEST_VALUE:
            raise Unreadable(line, TOO_LONG)
        inner = _json_within(text, field)
        if inner is not None and (ID_FIELD.search(field) or _holds_chat(inner)):
            yield from self.items(line, field, inner)
        elif self.wants(field):
            self._has_values = True
            if self._stops:
                self._stops.see_text(text)
            if len(text) <= BODY:
                yield Passage(line, field, text)
            else:
                yield from stretch(line, field, text, 0, len(text))
            if inner is not None:
                yield from self._escaped(line, field, text, inner)

    def _escaped(self, line: int, field: str, text: str, inner: Any) -> Iterator[Item]:
        """The model may get JSON as it is, or decoded. These are the strings that differ."""
        for item in Records([], self._chat).items(line, field, inner):
            if isinstance(item, Passage) and item.text not in text:
                yield item

    def _object(self, line: int, field: str, value: Mapping[Any, Any]) -> Iterator[Item]:
        if self._stops and isinstance(value.get("input_ids"), list):
            self._stops.see_ids(value["input_ids"], value.get("labels"))
        for key, item in value.items():
            if key not in self._keys and (not self.fields or self._named_by(field)):
                if len(self._keys) < MOST_KEYS:
                    self._keys.add(key)
                yield from stretch(line, f"{field} {KEY}".strip(), str(key), 0, len(str(key)))
            yield from self.items(line, f"{field}.{key}" if field else str(key), item)

    def _array(self, line: int, field: str, values: Any) -> Iterator[Item]:
        if not values:
            return
        if type(values[0]) is not int and "_ids" in field and all(map(is_whole_number, values)):
            values = list(map(int, values))  # as pandas and spreadsheets may write ids
        if type(values[0]) is int and set(map(type, values)) == {int}:
            name = INDEX.sub("", field).rpartition(".")[2]
            if (ID_FIELD.search(field) or name in self.fields) and self.wants(field):
                self._has_values = True
                yield TokenIds(line, field, values)
            return
        if isinstance(values[0], str) and '"role"' in values[0]:  # a column of the type JSON
            values = [_json_within(value, field) or value for value in values]
        if messages := as_messages(values):
            yield from self._conversation(line, field, messages)
            return
        for index, value in enumerate(values):
            if not isinstance(value, float):
                yield from self.items(line, f"{field}[{index}]", value)

    def _conversation(self, line: int, field: str, messages: list[Message]) -> Iterator[Item]:
        """Each message answers for the template's text before it, and the last for the end too."""
        rendered = self._chat.render(messages)
        for index, message in enumerate(messages):
            place = f"{field}[{index}].{message.text_key}"
            if self.wants(place):
                self._has_values = True
                for token, start, end in self._chat.markers_in(message.text):
                    yield Marker(line, place, token, message.text, start, end)
                if rendered:
                    yield from stretch(line, place, rendered.text, *rendered.spans[index])
                else:
                    yield Passage(line, place, message.role)
                    yield from stretch(line, place, message.text, 0, len(message.text))
                if inner := _json_within(message.text, place):
                    yield from self._escaped(line, place, message.text, inner)
            yield from self.items(line, f"{field}[{index}]", message.others)
        if self._stops and rendered and messages[-1].role == "assistant":
            self._stops.see_answer(rendered.after_last)


def is_whole_number(value: Any) -> bool:
    if isinstance(value, str):
        return value.isascii() and value.isdigit() and len(value) < 10
    return type(value) is int or (isinstance(value, float) and value.is_integer())


def _json_within(text: Any, field: str) -> Any:
    """The value that a string spells, where reading it would show more than the string does."""
    if not isinstance(text, str) or not text.lstrip().startswith(("{", "[", '"')):
        return None
    if "\\" not in text and '"role"' not in text and not ID_FIELD.search(field):
        return None
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _holds_chat(value: Any) -> bool:
    parts = value.values() if isinstance(value, dict) else [value]
    return any(isinstance(part, list) and as_messages(part) for part in parts)
