"""Which tokens went bad between two runs, and which got well."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import get_args

import numpy as np

from glitchprober.engine.errors import InputError
from glitchprober.engine.records import findings
from glitchprober.engine.records.allowing import allowed_ids
from glitchprober.engine.records.diagnosis import Finding
from glitchprober.engine.records.drift import Drift, DriftedRow, ScriptTotal, totals_by_script
from glitchprober.engine.records.vocabulary import Flags, Ids, Verdict
from glitchprober.engine.runs.results import Results
from glitchprober.engine.settings import TokenGroup

# A lead of the chosen token over the next, in nats, that rounding alone can reverse.
# From benchmarks/rounding.py.
NEAR_TIE = {"float32": 0.001, "float16": 0.04, "bfloat16": 0.35, "unknown": 0.35}
# A cause that comes or goes is news only if the evidence has changed by more than these factors.
PROBABILITY_FACTOR, INDICATOR_FACTOR = 10, 2
CERTAIN_ABOVE = 0.9  # a token that one run gave back so surely was on no threshold
LEAST_OVERLAP = 0.5

Pair = tuple[int, int]  # a token's id in each run


def drift_record(revision: str) -> str:
    """The name under which a run keeps its drift from the model of that revision."""
    return f"drift/{hashlib.sha256(revision.encode()).hexdigest()[:16]}"


@dataclass(frozen=True)
class Changes:
    new: list[Pair]
    gone: list[Pair]
    unchanged: list[Pair]
    near_ties: list[Pair]  # they changed sides on next to no change in the evidence
    only_second: list[int]  # bad in the second run, and not tested in the first


class Comparison:
    """`drift` is None until it has been measured, which takes both models' weights."""

    def __init__(
        self,
        first: Results,
        second: Results,
        allow: Sequence[str] = (),
        allow_partial: bool = False,
    ) -> None:
        self.first, self.second = first, second
        self.same_vocabulary = first.vocabulary.texts == second.vocabulary.texts
        self._allowed = allowed_ids(allow, second.vocabulary)
        self._left, self._right = self._match(
            *(run.tested | run.control for run in (first, second))
        )
        self.compared = int(first.tested[self._left].sum())
        self._require_overlap(allow_partial)
        self.same_probes = _wordings(first) == _wordings(second)
        same_weights = first.manifest.revision == second.manifest.revision
        same_weights &= not second.manifest.settings.server  # its revision names no weights
        self._only_rounding = same_weights and _wordings(first)[0] == _wordings(second)[0]
        self.changes = {group: self._changes(group) for group in get_args(TokenGroup)}
        stored = second.run.read_record(drift_record(first.manifest.revision), Drift)
        self.drift = Drift() if same_weights else stored
        self.why_no_drift = "The weights were not loaded."

    @property
    def drifted(self) -> list[DriftedRow]:
        return self.drift.without(self._allowed).rows if self.drift else []

    @property
    def findings(self) -> list[Finding]:
        """Those of the second model that the first does not have."""
        first, second = self.first, self.second
        changes, known = self.changes["broken"], {(f.kind, f.severity) for f in first.findings}
        new = {token for _, token in changes.new}
        found = [
            finding
            for finding in second.findings_without(self._allowed)
            if finding.kind != "broken-tokens"
            and ((finding.kind, finding.severity) not in known or new.intersection(finding.ids))
        ]
        causes = {t: cause for t, cause in second.causes_without(set()).items() if t in new}
        if causes:
            found.append(findings.broken_tokens(causes, second.vocabulary, second.subject))
        if self.drift:
            drift, base = self.drift.without(self._allowed), first.manifest.model
            found += findings.about_drift(drift, second.vocabulary, second.subject, base)
        return findings.in_order(found)

    def by_script(self, group: TokenGroup) -> list[ScriptTotal]:
        lost = [*(token for _, token in self.changes[group].new), *(r.id for r in self.drifted)]
        return totals_by_script(lost, self.second.vocabulary.texts)

    def has_worsened(self, group: TokenGroup) -> bool:
        for results in (self.first, self.second):
            results.require_group(group)
        has_error = any(finding.severity == "error" for finding in self.findings)
        return has_error or bool(self.changes[group].new)

    def _require_overlap(self, allow_partial: bool) -> None:
        first, second = self.first, self.second
        names = f"{first.run.name} and {second.run.name}"
        for run in (first, second):
            if len(run.labelled) < len(run.manifest.blocks) and not allow_partial:
                raise InputError(
                    f"The scan of {run.run.name} is unfinished. Resume it, or add --allow-partial."
                )
        if not self.compared:
            raise InputError(f"{names} have tested no token in common.")
        left, right = self._match(*(run.verdicts != Verdict.untestable for run in (first, second)))
        either = int((first.tested[left] | second.tested[right]).sum())
        if self.compared < LEAST_OVERLAP * either and not allow_partial:
            raise InputError(
                f"{names} have only {self.compared:,} of their {either:,} tested tokens in common. "
                "Scan the same tokens of both, or add --allow-partial."
            )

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
            self._is_near_tie(pair) or (group != "failed" and self._is_on_a_threshold(pair))
            for pair in zip(self._left[tied], self._right[tied], strict=True)
        ]
        is_allowed = np.isin(self._right, list(self._allowed))
        return Changes(
            new=pairs(after & ~before & ~tied & ~is_allowed),
            gone=pairs(before & ~after & ~tied),
            unchanged=pairs(before & after),
            near_ties=pairs(tied),
            only_second=np.setdiff1d(np.flatnonzero(second.group(group)), self._right).tolist(),
        )

    def _match(self, in_first: Flags, in_second: Flags) -> tuple[Ids, Ids]:
        """Those of these tokens that both vocabularies have."""
        left, right = np.flatnonzero(in_first), np.flatnonzero(in_second)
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

    def _is_on_a_threshold(self, pair: Pair) -> bool:
        """Whether all that both runs measured of a token is much the same."""
        sides = list(zip((self.first, self.second), pair, strict=True))
        if any(run.cause(token) in ("non-finite", "intrusive") for run, token in sides):
            return False
        low, high = sorted(run.vocabulary.indicator[token] for run, token in sides)
        if high > INDICATOR_FACTOR * low:
            return False
        if self.first.vocabulary.looks_untrained[pair[0]] and self.second.undertrained[pair[1]]:
            return True  # an untrained row, which the first model happened to copy
        before, after = np.array([_measures(run, token) for run, token in sides])
        is_known = ~np.isnan(before + after)
        if not is_known.any():  # a control token that was judged by its looks
            return len({run.vocabulary.looks_untrained[token] for run, token in sides}) > 1
        least, most = np.minimum(before, after)[is_known], np.maximum(before, after)[is_known]
        return bool((most <= PROBABILITY_FACTOR * least).all() and most.max() < CERTAIN_ABOVE)


def _measures(results: Results, token: int) -> list[float]:
    """The probability of its own id in the probe and in running text. NaN where not measured."""
    diagnosis = results.diagnoses.get(token)
    in_text = diagnosis.text_probability if diagnosis else None
    return [float(results.probabilities[token]), np.nan if in_text is None else in_text]


def _reachable_first(results: Results, ids: Ids) -> list[tuple[str, int]]:
    """SentencePiece has both a piece and a byte for a letter. No text yields the byte."""
    vocabulary = results.vocabulary
    ordered = ids[np.argsort(vocabulary.unreachable[ids], kind="stable")]
    return [(vocabulary.texts[token], token) for token in ordered.tolist()]


def _wordings(results: Results) -> list[object]:
    return [(p.head_text, p.tail_text, p.match, p.max_new_tokens) for p in results.manifest.probes]
