"""Reads all the data that a user names, and keeps count of what could not be read."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from glitchprober.engine.data.chat import ChatFormat
from glitchprober.engine.data.files import read_file
from glitchprober.engine.data.opening import files_in, shown_name
from glitchprober.engine.data.passage import Item, Passage, Unreadable, require_unicode
from glitchprober.engine.data.records import Records
from glitchprober.engine.data.stops import StopTally
from glitchprober.engine.errors import InputError
from glitchprober.engine.records.vocabulary import Vocabulary
from glitchprober.engine.settings import Format

DATA_SET_NAME = "the data set"


@dataclass(frozen=True)
class Data:
    names: list[str] = field(default_factory=list)  # files, folders, or - for standard input
    fields: list[str] = field(default_factory=list)
    format: Format | None = None
    records: Iterable[Any] | None = None  # from Python

    def __bool__(self) -> bool:
        return bool(self.names) or self.records is not None


class Reader:
    """After `items` has run out, the other members hold the totals."""

    def __init__(self, tokenizer_folder: Path, vocabulary: Vocabulary) -> None:
        try:
            self.tokenizer = Tokenizer.from_file(str(tokenizer_folder / "tokenizer.json"))
        except Exception as error:  # the library raises nothing narrower
            raise InputError("Reading data needs a tokenizer.json, and there is none.") from error
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        added, roles = self.tokenizer.get_added_tokens_decoder(), vocabulary.roles
        framing = [t for t in roles if t in added and added[t].special and roles[t] != ["pad"]]
        self._chat = ChatFormat(tokenizer_folder, {added[t].content: t for t in framing})
        stops = {t: self.tokenizer.id_to_token(t) for t in roles if "stop" in roles[t] and t >= 0}
        self.stops = StopTally({token: text for token, text in stops.items() if text})
        self.problems: list[str] = []
        self.files = 0

    def items(self, data: Data) -> Iterator[tuple[str, Item]]:
        """Each with the name of its file."""
        found: set[str] = set()
        has_items = False
        for name, records, items in self._sources(data):
            try:
                for item in items:
                    if isinstance(item, Passage):
                        require_unicode(item)
                    has_items = True
                    yield name, item
                self.files += 1
            except Unreadable as error:
                self._complain(name, str(error), error.line)
            found |= records.found
        missing = [name for name in data.fields if name not in found]
        if missing and not self.problems:
            self.problems.append(f"No file has text in a field named {missing[0]}.")
        if not has_items and not self.problems:
            names = ", ".join(map(shown_name, data.names)) or DATA_SET_NAME
            self.problems.append(f"There is no text in {names}.")

    def _sources(self, data: Data) -> Iterator[tuple[str, Records, Iterator[Item]]]:
        for name in data.names:
            for file in files_in(name, self._complain):
                records = Records(data.fields, self._chat, self.stops)
                yield shown_name(file), records, read_file(file, data.format, records)
        if data.records is not None:
            records = Records(data.fields, self._chat, self.stops)
            yield DATA_SET_NAME, records, _in_memory(data.records, records)

    def _complain(self, name: str, cause: str, line: int | None = None) -> None:
        place = "standard input" if name == "-" else shown_name(name)
        if line:
            place += f", line {line}"
        self.problems.append(f"{place}: {cause}.")


def _in_memory(values: Iterable[Any], records: Records) -> Iterator[Item]:
    for number, value in enumerate(values, start=1):
        yield from records.items(number, "", value)
    records.require_all_read()
