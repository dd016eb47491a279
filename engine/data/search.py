"""Tokenizes passages in batches, and reports each occurrence of a run's bad tokens."""

from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from tokenizers import Tokenizer
from tokenizers.models import BPE

from glitchprober.engine.data.chat import ChatTemplate
from glitchprober.engine.data.files import files_in, read_file
from glitchprober.engine.data.passage import Passage, Unreadable, line_of, require_utf8
from glitchprober.engine.data.records import Records
from glitchprober.engine.errors import InputError
from glitchprober.engine.runs.results import Results
from glitchprober.engine.settings import Format, TokenGroup

BATCH_CHARACTERS, BATCH_PASSAGES = 1 << 20, 1 << 13
CONTEXT = 30  # characters on each side of a hit
# Offsets cost a little, and tokenizing again costs more: take them at once if hits are this common.
COMMON_HITS = 0.15
MOST_NEEDLES = 64

Batch = list[tuple[str, Passage]]  # each with its file


@dataclass(frozen=True, slots=True)
class Hit:
    file: str
    line: int
    field: str | None
    id: int
    text: str
    context: str


class Check:
    """After `hits` has run out, the other members hold the totals."""

    def __init__(self, results: Results, group: TokenGroup, allow_partial: bool) -> None:
        run = results.run
        if (unchecked := results.counts["unchecked"]) and not allow_partial:
            raise InputError(
                f"Run {run.name} leaves {unchecked:,} tokens unchecked, so it could miss some. "
                "Finish a scan of the whole vocabulary, or add --allow-partial."
            )
        try:
            self._tokenizer = Tokenizer.from_file(str(run.tokenizer_folder / "tokenizer.json"))
        except Exception as error:  # the library raises nothing narrower
            raise InputError(f"Run {run.name} holds no tokenizer.json that can be read.") from error
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._template = ChatTemplate.of(run.tokenizer_folder)
        self._texts = results.vocabulary.texts
        self._bad = set(results.group(group).nonzero()[0].tolist())
        self._needles, self._hits_are_common = self._choose_needles(), False
        self.counts: Counter[int] = Counter()
        self.problems: list[str] = []
        self.files = self.characters = 0

    def hits(
        self, names: list[str], fields: list[str], format_: Format | None
    ) -> Iterator[list[Hit]]:
        """A list for each batch. One batch is read while the one before is tokenized."""
        with ThreadPoolExecutor(2) as threads:
            waiting = None
            for batch in _batches(self._passages(names, fields, format_)):
                waiting, before = threads.submit(self._search, batch), waiting
                if before:
                    yield self._counted(before.result())
            if waiting:
                yield self._counted(waiting.result())
        if not self.characters and not self.problems:
            self.problems.append(f"There is no text in {', '.join(names)}.")

    def _choose_needles(self) -> set[str] | None:
        """Strings of which a text with a hit has one, if looking for them is exact and is quicker
        than tokenizing. A normalizer changes the text, and the unknown token stands for any."""
        unknown = getattr(self._tokenizer.model, "unk_token", "")
        is_literal = self._tokenizer.normalizer is None and isinstance(self._tokenizer.model, BPE)
        if not is_literal or self._tokenizer.token_to_id(unknown or "") in self._bad:
            return None
        needles = {max(self._texts[token].split(" "), key=len) for token in self._bad}
        return needles if len(needles) <= MOST_NEEDLES else None

    def _counted(self, hits: list[Hit]) -> list[Hit]:
        self.counts.update(hit.id for hit in hits)
        return hits

    def _passages(
        self, names: list[str], fields: list[str], format_: Format | None
    ) -> Iterator[tuple[str, Passage]]:
        def complain(error: OSError) -> None:
            self.problems.append(f"{error.filename}: {error.strerror}.")

        found: set[str] = set()
        for file in (file for name in names for file in files_in(name, complain)):
            records = Records(fields, self._template)
            try:
                for passage in read_file(file, format_, records):
                    require_utf8(passage)
                    self.characters += len(passage.text)
                    yield file, passage
                self.files += 1
            except Unreadable as error:
                place = "standard input" if file == "-" else file
                self.problems.append(
                    f"{place}{f', line {error.line}' if error.line else ''}: {error}."
                )
            found |= records.found
        if (missing := [name for name in fields if name not in found]) and not self.problems:
            self.problems.append(f"No file has text in a field named {missing[0]}.")

    def _search(self, batch: Batch) -> list[Hit]:
        def suspects(encode: Any, batch: Batch) -> list[tuple[tuple[str, Passage], Any]]:
            encodings = encode([passage.text for _, passage in batch], add_special_tokens=False)
            pairs = zip(batch, encodings, strict=True)
            return [pair for pair in pairs if not self._bad.isdisjoint(pair[1].ids)]

        if (needles := self._needles) is not None:
            batch = [item for item in batch if any(map(item[1].text.__contains__, needles))]
        count = len(batch)
        if not self._hits_are_common:
            batch = [item for item, _ in suspects(self._tokenizer.encode_batch_fast, batch)]
        found = suspects(self._tokenizer.encode_batch, batch)
        self._hits_are_common = len(found) > COMMON_HITS * count
        return [hit for item, encoding in found for hit in self._locate(*item, encoding)]

    def _locate(self, file: str, passage: Passage, encoding: Any) -> Iterator[Hit]:
        text, bad = passage.text, self._bad
        for index, token in [pair for pair in enumerate(encoding.ids) if pair[1] in bad]:
            start, end = encoding.token_to_chars(index)
            if passage.start <= start < passage.end:
                context = text[max(start - CONTEXT, 0) : end + CONTEXT]
                line = line_of(passage, start)
                yield Hit(file, line, passage.field, token, self._texts[token], context)


def _batches(passages: Iterator[tuple[str, Passage]]) -> Iterator[Batch]:
    batch, size = Batch(), 0
    for item in passages:
        batch.append(item)
        size += len(item[1].text)
        if size > BATCH_CHARACTERS or len(batch) == BATCH_PASSAGES:
            yield batch
            batch, size = [], 0
    yield batch
