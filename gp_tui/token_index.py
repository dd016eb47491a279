"""Searches, filters and sorts a vocabulary, quickly enough for every key press."""

from collections.abc import Callable

import numpy as np

from glitchprober.engine.escapes import visible
from glitchprober.engine.records.vocabulary import Flags, Ids, Verdict, piece_as_text
from glitchprober.engine.runs.results import Results


def _with_verdict(verdict: Verdict) -> Callable[[Results], Flags]:
    return lambda results: results.verdicts == verdict


FILTERS: dict[str, Callable[[Results], Flags]] = {
    "all": lambda results: np.ones(len(results.verdicts), dtype=bool),
    "broken": lambda results: results.broken,
    "failed": lambda results: results.failed,
    "undertrained": lambda results: results.undertrained,
    "glitch": _with_verdict(Verdict.glitch),
    "fragile": _with_verdict(Verdict.fragile),
    "normal": _with_verdict(Verdict.normal),
    "untestable": _with_verdict(Verdict.untestable),
    "unchecked": _with_verdict(Verdict.unchecked),
    "unreachable": lambda results: results.vocabulary.unreachable,
}
SORTS: dict[str, Callable[["TokenIndex"], Ids]] = {
    "worst first": lambda index: index.results.worst_first(),
    "by id": lambda index: np.arange(len(index.folded)),
    "by text": lambda index: index.alphabetical,
    "by score": lambda index: np.argsort(-index.results.score),
}


class TokenIndex:
    def __init__(self, results: Results) -> None:
        self.results: Results = results
        self.folded: list[str] = [text.casefold() for text in results.vocabulary.texts]
        self._search: tuple[str, Flags, Flags] | None = None
        keys = [text.lstrip() for text in self.folded]
        self.alphabetical: Ids = np.array(sorted(range(len(keys)), key=keys.__getitem__))

    def select(self, query: str, filter_name: str, sort_name: str) -> Ids:
        """Ids in display order. Whole matches of the text or the id come first."""
        order = SORTS[sort_name](self)
        order = order[FILTERS[filter_name](self.results)[order]]
        if not query:
            return order
        if not self._search or self._search[0] != query:
            self._search = (query, *self._matches(query))
        _, whole, partial = self._search
        return np.concatenate([order[whole[order]], order[partial[order] & ~whole[order]]])

    def _matches(self, query: str) -> tuple[Flags, Flags]:
        forms = {query.casefold(), piece_as_text(query).casefold()}
        hits = [token for form in forms for token, text in enumerate(self.folded) if form in text]
        if "\\" in query:  # as the table shows a control character
            odd = (pair for pair in enumerate(self.folded) if not pair[1].isprintable())
            hits += [token for token, text in odd if query.casefold() in visible(text)]
        whole, partial = np.zeros((2, len(self.folded)), dtype=bool)
        partial[hits] = True
        bare = {form.strip() for form in forms}
        whole[[token for token in hits if self.folded[token].strip() in bare]] = True
        wanted = query.strip().removeprefix("#")
        if wanted.isdecimal() and len(wanted) < 10 and int(wanted) < len(whole):
            whole[int(wanted)] = True
        return whole, partial
