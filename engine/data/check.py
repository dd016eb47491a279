"""Looks in data for the tokens that a run has found."""

from collections import Counter
from collections.abc import Iterator, Sequence

from glitchprober.engine.data.reading import Data, Reader
from glitchprober.engine.data.search import Hit, Search
from glitchprober.engine.errors import InputError
from glitchprober.engine.records.allowing import allowed_ids
from glitchprober.engine.records.vocabulary import Verdict
from glitchprober.engine.runs.results import Results
from glitchprober.engine.settings import TokenGroup


class Check:
    """After `hits` has run out, the other members hold the totals."""

    def __init__(
        self, results: Results, group: TokenGroup, allow_partial: bool, allow: Sequence[str] = ()
    ) -> None:
        run, vocabulary = results.run, results.vocabulary
        unchecked = results.verdicts == Verdict.unchecked
        if unchecked.any() and not allow_partial:
            raise InputError(
                f"Run {run.name} leaves {unchecked.sum():,} tokens unchecked, so it could miss "
                "some. Finish a scan of the whole vocabulary, or add --allow-partial."
            )
        self._allowed = allowed_ids(allow, vocabulary)
        wanted = set(results.require_group(group).nonzero()[0].tolist()) - self._allowed
        self._reader = Reader(run.tokenizer_folder, vocabulary)
        self._search = Search(
            self._reader, vocabulary, wanted, unchecked if unchecked.any() else None
        )
        self.counts: Counter[int] = Counter()
        self.texts: dict[int, str] = {}  # of those ids, which may have no row
        self.problems = self._reader.problems

    def hits(self, data: Data) -> Iterator[list[Hit]]:
        """A list for each batch."""
        for found in self._search.hits(data):
            hits = [hit for hit in found if hit.id not in self._allowed]
            self.counts.update(hit.id for hit in hits)
            self.texts.update((hit.id, hit.text) for hit in hits)
            yield hits

    @property
    def files(self) -> int:
        return self._reader.files

    @property
    def unchecked(self) -> Counter[int]:
        """Occurrences of the tokens that the run has no verdict for."""
        return self._search.counts
