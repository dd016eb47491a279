"""The text in a record of a data set: each string, and chat messages inside the chat template."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from glitchprober.engine.data.chat import ChatTemplate
from glitchprober.engine.data.passage import (
    BODY,
    LONGEST_VALUE,
    TOO_LONG,
    Passage,
    Unreadable,
    stretch,
)

INDEX = re.compile(r"\[[0-9]+\]")


class Records:
    """`fields` narrows the check to those, if there are any."""

    def __init__(self, fields: list[str], template: ChatTemplate | None) -> None:
        self.fields, self._template = fields, template
        self.found: set[str] = set()  # of `fields`
        self.has_records = False  # as plain text has not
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

    def passages(self, line: int, field: str, value: Any) -> Iterator[Passage]:
        if isinstance(value, str):
            if len(value) > LONGEST_VALUE:
                raise Unreadable(line, TOO_LONG)
            if not self.wants(field) or not value:
                return
            if len(value) <= BODY:
                yield Passage(line, field, value)
            else:
                yield from stretch(line, field, value, 0, len(value))
        elif isinstance(value, dict):
            for key, item in value.items():
                yield from self.passages(line, f"{field}.{key}" if field else key, item)
        elif isinstance(value, list | tuple):
            if self._template and (chat := self._template.render(value)):
                yield from self._conversation(line, field, value, *chat)
                return
            for index, item in enumerate(value):
                if not isinstance(item, int | float):
                    yield from self.passages(line, f"{field}[{index}]", item)

    def _conversation(
        self, line: int, field: str, messages: Any, text: str, ends: list[int]
    ) -> Iterator[Passage]:
        """Each message answers for the template's text before it, and the last for the end too."""
        start = 0
        for index, (message, end) in enumerate(zip(messages, ends, strict=True)):
            place = f"{field}[{index}]"
            if self.wants(f"{place}.content"):
                yield from stretch(line, f"{place}.content", text, start, end)
            others = {k: v for k, v in message.items() if k not in ("role", "content")}
            yield from self.passages(line, place, others)
            start = end
