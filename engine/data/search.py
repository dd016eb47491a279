"""Tokenizes data in batches, and reports each occurrence of some tokens."""

from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from tokenizers.models import BPE

from glitchprober.engine.data.passage import Item, Marker, Passage, TokenIds, line_of
from glitchprober.engine.data.reading import Data, Reader
from glitchprober.engine.records.vocabulary import Flags, Vocabulary

BATCH_CHARACTERS, BATCH_ITEMS = 1 << 20, 1 << 13
CONTEXT, CONTEXT_IDS = 30, 8  # characters, or ids, on each side of a hit
# Offsets cost a little, and tokenizing again costs more: take them at once if hits are this common.
COMMON_HITS = 0.15
MOST_NEEDLES = 128

Batch = list[tuple[str, Any]]  # items, each with its file
# A token that was looked for, an id beyond the embedding matrix, or a marker in a message's text.
HitKind = Literal["token", "no-row", "marker"]


@dataclass(frozen=True, slots=True)
class Hit:
    file: str
    line: int
    field: str | None
    id: int
    text: str
    context: str
    kind: HitKind


class Search:
    """`counted` are tokens whose occurrences are only counted, in `counts`."""

    def __init__(
        self,
        reader: Reader,
        vocabulary: Vocabulary,
        wanted: Iterable[int],
        counted: Flags | None = None,
    ) -> None:
        self._reader, self._tokenizer, self._texts = reader, reader.tokenizer, vocabulary.texts
        self._counted, self._hits_are_common = counted, False
        self.counts: Counter[int] = Counter()
        self._look_for({*wanted, *vocabulary.beyond_matrix})

    def hits(self, data: Data) -> Iterator[list[Hit]]:
        """A list for each batch. One batch is read while the one before is tokenized."""
        with ThreadPoolExecutor(2) as threads:
            waiting = None
            for batch in _batches(self._reader.items(data)):
                waiting, before = threads.submit(self._search, batch), waiting
                if before:
                    yield self._add_up(*before.result())
            if waiting:
                yield self._add_up(*waiting.result())

    def forget(self, tokens: set[int]) -> None:
        """Stops looking for these, from one of the next batches on."""
        if self._wanted & tokens:
            self._look_for(self._wanted - tokens)

    def _look_for(self, tokens: set[int]) -> None:
        self._wanted, self._needles = tokens, self._choose_needles(tokens)

    def _choose_needles(self, tokens: set[int]) -> set[str] | None:
        """Strings of which a text with a hit has one, if looking for them is exact and is quicker
        than tokenizing. A normalizer changes the text, and the unknown token stands for any."""
        tokenizer = self._tokenizer
        unknown = getattr(tokenizer.model, "unk_token", "")
        is_literal = tokenizer.normalizer is None and isinstance(tokenizer.model, BPE)
        if not is_literal or tokenizer.token_to_id(unknown or "") in tokens:
            return None
        needles = {max(self._text(token).split(" "), key=len) for token in tokens}
        return needles if len(needles) <= MOST_NEEDLES and self._counted is None else None

    def _text(self, token: int) -> str:
        if 0 <= token < len(self._texts):
            return self._texts[token]
        if 0 <= token < 2**32:
            return self._tokenizer.id_to_token(token) or ""
        return ""

    def _add_up(self, hits: list[Hit], counts: Counter[int]) -> list[Hit]:
        self.counts.update(counts)
        return hits

    def _search(self, batch: Batch) -> tuple[list[Hit], Counter[int]]:
        counts: Counter[int] = Counter()
        passages = [item for _, item in batch if isinstance(item, Passage)]
        encodings = self._encode_those_with_hits(passages, counts)
        hits: list[Hit] = []
        for file, item in batch:
            if isinstance(item, Marker):
                context = _around(item.text, item.start, item.end)
                text = self._text(item.id)
                hits.append(Hit(file, item.line, item.field, item.id, text, context, "marker"))
            elif isinstance(item, TokenIds):
                hits += self._among_ids(file, item, counts)
            elif id(item) in encodings:
                hits += self._locate(file, item, encodings[id(item)])
        return hits, counts

    def _encode_those_with_hits(
        self, passages: list[Passage], counts: Counter[int]
    ) -> dict[int, Any]:
        """By the identity of their passages."""
        wanted, needles = self._wanted, self._needles

        def with_hits(encode: Any, passages: list[Passage]) -> list[tuple[Passage, Any]]:
            encodings = encode([passage.text for passage in passages], add_special_tokens=False)
            pairs = list(zip(passages, encodings, strict=True))
            if self._counted is not None:
                self._count([token for pair in pairs for token in _within(*pair)], counts)
            return [pair for pair in pairs if not wanted.isdisjoint(pair[1].ids)]

        if needles is not None:
            passages = [p for p in passages if any(map(p.text.__contains__, needles))]
        count = len(passages)
        if not self._hits_are_common and self._counted is None:
            passages = [p for p, _ in with_hits(self._tokenizer.encode_batch_fast, passages)]
        found = with_hits(self._tokenizer.encode_batch, passages)
        self._hits_are_common = len(found) > COMMON_HITS * count
        return {id(passage): encoding for passage, encoding in found}

    def _count(self, ids: list[int], counts: Counter[int]) -> None:
        if self._counted is not None:
            known = np.array([token for token in ids if 0 <= token < len(self._texts)], np.int64)
            counts.update(known[self._counted[known]].tolist())

    def _locate(self, file: str, passage: Passage, encoding: Any) -> Iterator[Hit]:
        wanted = self._wanted
        for index, token in [pair for pair in enumerate(encoding.ids) if pair[1] in wanted]:
            start, end = encoding.token_to_chars(index)
            if passage.start <= start < passage.end:
                context = _around(passage.text, start, end)
                yield self._hit(file, line_of(passage, start), passage.field, token, context)

    def _among_ids(self, file: str, item: TokenIds, counts: Counter[int]) -> Iterator[Hit]:
        ids, rows, wanted = item.ids, len(self._texts), self._wanted
        self._count(ids, counts)
        if wanted.isdisjoint(ids) and min(ids) >= 0 and max(ids) < rows:
            return
        for index, token in enumerate(ids):
            is_masked = token == -100 and "input_ids" not in item.field
            if token in wanted or not (0 <= token < rows or is_masked):
                near = ids[max(index - CONTEXT_IDS, 0) : index + CONTEXT_IDS + 1]
                yield self._hit(file, item.line, item.field, token, "".join(map(self._text, near)))

    def _hit(self, file: str, line: int, field: str | None, token: int, context: str) -> Hit:
        kind: HitKind = "token" if 0 <= token < len(self._texts) else "no-row"
        token = max(min(token, 2**63 - 1), -(2**63))  # JSON's numbers have no limit
        return Hit(file, line, field, token, self._text(token), context, kind)


def _around(text: str, start: int, end: int) -> str:
    return text[max(start - CONTEXT, 0) : end + CONTEXT]


def _within(passage: Passage, encoding: Any) -> list[int]:
    """The ids that count, without those of the margins."""
    pairs = zip(encoding.ids, encoding.offsets, strict=True)
    return [token for token, (start, _) in pairs if passage.start <= start < passage.end]


def _batches(items: Iterator[tuple[str, Item]]) -> Iterator[Batch]:
    batch, size = Batch(), 0
    for file, item in items:
        batch.append((file, item))
        size += len(item.ids if isinstance(item, TokenIds) else item.text)
        if size > BATCH_CHARACTERS or len(batch) == BATCH_ITEMS:
            yield batch
            batch, size = [], 0
    yield batch
