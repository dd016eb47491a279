"""Which tokens went bad between two runs, and which got well."""

from collections import defaultdict
from dataclasses import dataclass
from typing import get_args

import numpy as np

from glitchprober.engine.errors import InputError
from glitchprober.engine.records.vocabulary import Flags, Ids
from glitchprober.engine.runs.results import Results
from glitchprober.engine.settings import TokenGroup

# A lead of the chosen token over the next, in nats, that rounding alone can reverse.
NEAR_TIE = {"float32": 0.01, "float16": 0.25, "bfloat16": 1.0}

Pair = tuple[int, int]  # a token's id in each run


@dataclass(frozen=True)
class Changes:
    new: list[Pair]
    gone: list[Pair]
    unchanged: list[Pair]
    near_ties: list[Pair]  # they changed sides by rounding alone
    only_second: list[int]  # bad in the second run, and not tested in the first


class Comparison:
    def __init__(self, first: Results, second: Results) -> None:
        self.first, self.second = first, second
        self.same_vocabulary = first.vocabulary.texts == second.vocabulary.texts
        self._left, self._right = self._match()
        self.compared = int(first.tested[self._left].sum())
        if not self.compared:
            raise InputError(
                f"{first.run.name} and {second.run.name} have tested no token in common."
            )
        self.same_probes = _wordings(first) == _wordings(second)
        self._only_rounding = (
            first.manifest.revision == second.manifest.revision
            and _wordings(first)[0] == _wordings(second)[0]
        )
        self.changes = {group: self._changes(group) for group in get_args(TokenGroup)}

    def _changes(self, group: TokenGroup) -> Changes:
        first, second = self.first, self.second
        before, after = first.group(group)[self._left], second.group(group)[self._right]
        if group == "broken" and not (first.manifest.checkup and second.manifest.checkup):
            return self._changes("undertrained")  # which is all that format 1 knows of that
        if group == "undertrained":  # a token that still fails has not got well by its looks
            after |= before & second.group("glitch")[self._right]

        def pairs(chosen: Flags) -> list[Pair]:
            order = np.argsort(second.vocabulary.indicator[self._right[chosen]], kind="stable")
            return list(
                zip(
                    self._left[chosen][order].tolist(),
                    self._right[chosen][order].tolist(),
                    strict=True,
                )
            )

        tied = before != after
        tied[tied] = [
            self._is_near_tie(pair)
            for pair in zip(self._left[tied], self._right[tied], strict=True)
        ]
        return Changes(
            new=pairs(after & ~before & ~tied),
            gone=pairs(before & ~after & ~tied),
            unchanged=pairs(before & after),
            near_ties=pairs(tied),
            only_second=np.setdiff1d(np.flatnonzero(second.group(group)), self._right).tolist(),
        )

    def _match(self) -> tuple[Ids, Ids]:
        """Tokens that both runs have judged. Every control token is."""
        left, right = (
            np.flatnonzero(run.tested | run.control) for run in (self.first, self.second)
        )
        if self.same_vocabulary:
            pairs = [(token, token) for token in np.intersect1d(left, right).tolist()]
        else:  # these tokens are valid UTF-8, so equal text is equal bytes
            twins = defaultdict(list)
            for text, token in _reachable_first(self.first, left):
                twins[text].append(token)
            keyed = ((twins[text], token) for text, token in _reachable_first(self.second, right))
            pairs = [(same.pop(0), token) for same, token in keyed if same]
        left, right = np.array(pairs, dtype=np.int64).reshape(-1, 2).T
        alike = self.first.control[left] == self.second.control[right]
        return left[alike], right[alike]

    def _is_near_tie(self, pair: Pair) -> bool:
        """Whether the probe that one run passed and the other failed was close in both."""
        if self._only_rounding:
            return True
        runs = (self.first, self.second)
        limit = max(NEAR_TIE[run.manifest.dtype] for run in runs)
        one, other = (
            {
                probe.name: (passed, run.leads[token, number])
                for number, (probe, _, passed) in enumerate(run.evidence(token))
            }
            for run, token in zip(runs, pair, strict=True)
        )
        return any(
            one[name][0] != other[name][0] and max(one[name][1], other[name][1]) <= limit
            for name in one.keys() & other.keys()
        )


def _reachable_first(results: Results, ids: Ids) -> list[tuple[str, int]]:
    """SentencePiece has both a piece and a byte for a letter. No text yields the byte."""
    vocabulary = results.vocabulary
    ordered = ids[np.argsort(vocabulary.unreachable[ids], kind="stable")]
    return [(vocabulary.texts[token], token) for token in ordered.tolist()]


def _wordings(results: Results) -> list[object]:
    return [(p.head_text, p.tail_text, p.match, p.max_new_tokens) for p in results.manifest.probes]
