"""What the Python API returns."""

import weakref
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self, get_args

from glitchprober.engine.data.search import Hit
from glitchprober.engine.errors import InputError
from glitchprober.engine.model.source import InMemory
from glitchprober.engine.records.diagnosis import Cause, Finding
from glitchprober.engine.records.drift import DriftedRow, ScriptTotal
from glitchprober.engine.records.vocabulary import Verdict
from glitchprober.engine.runs.comparison import Comparison, Pair
from glitchprober.engine.runs.export import records
from glitchprober.engine.runs.folder import Run
from glitchprober.engine.runs.results import Results
from glitchprober.engine.settings import TokenGroup
from glitchprober.gp_tui.text.comparison import comparison_notes
from glitchprober.gp_tui.text.summary import headlines

VerdictName = Literal["normal", "fragile", "glitch", "untestable", "unchecked"]
Selection = Literal["all", "broken", "undertrained", "failed", VerdictName]


@dataclass(frozen=True)
class Token:
    """The fields of an export row."""

    id: int
    text: str
    verdict: VerdictName
    failed: bool | None
    undertrained: bool
    unreachable: bool
    reason: str | None
    reply: str | None
    score: float | None
    cause: Cause | None
    probability: float | None
    text_probability: float | None
    role: str | None


class ScanResult:
    """A finished scan. It does not keep a model in memory alive."""

    def __init__(self, run: Run, in_memory: InMemory | None = None) -> None:
        self._results = results = Results(run)
        self._model = weakref.ref(in_memory.model) if in_memory else None
        self._tokenizer = in_memory.tokenizer if in_memory else None
        self.run: Path = run.path
        self.findings: list[Finding] = results.findings
        self.counts: dict[str, int] = results.counts
        self.causes: dict[Cause, int] = results.cause_counts

    def tokens(self, which: Selection = "broken") -> list[Token]:
        """Those with a verdict, or those of a group. The worst come first."""
        results = self._results
        if which not in get_args(Selection):
            raise InputError(f"'{which}' should be one of {', '.join(get_args(Selection))}.")
        order = results.worst_first()
        if which == "broken" or which == "undertrained" or which == "failed":
            order = order[results.group(which)[order]]
        elif which != "all":
            order = order[results.verdicts[order] == Verdict[which]]
        rows: list[dict[str, Any]] = list(records(results))
        return [Token(**rows[token]) for token in order]

    def _in_memory(self) -> InMemory | None:
        model = self._model() if self._model else None
        return None if model is None else InMemory(model, self._tokenizer)

    def __repr__(self) -> str:
        return "\n".join(headlines(self._results, with_advice=True))


@dataclass(frozen=True)
class CheckResult:
    hits: list[Hit]
    counts: Counter[int]  # hits, by the token's id
    files: int  # that were read
    unchecked: int  # tokens of the data that a partial run has not tested


@dataclass(frozen=True)
class CompareResult:
    """Tokens are as the second run has them."""

    new: list[Token]
    gone: list[Token]
    unchanged: list[Token]
    near_ties: list[Token]
    only_second: list[Token]
    drifted: list[DriftedRow]
    drift_measured: bool
    scripts: list[ScriptTotal]
    findings: list[Finding]
    compared: int
    notes: list[str]

    @classmethod
    def of(cls, comparison: Comparison, group: TokenGroup) -> Self:
        changes = comparison.changes[group]
        rows: list[dict[str, Any]] = list(records(comparison.second))

        def in_second(pairs: list[Pair]) -> list[Token]:
            return [Token(**rows[token]) for _, token in pairs]

        return cls(
            new=in_second(changes.new),
            gone=in_second(changes.gone),
            unchanged=in_second(changes.unchanged),
            near_ties=in_second(changes.near_ties),
            only_second=[Token(**rows[token]) for token in changes.only_second],
            drifted=comparison.drifted,
            drift_measured=comparison.drift is not None,
            scripts=comparison.by_script(group),
            findings=comparison.findings,
            compared=comparison.compared,
            notes=comparison_notes(comparison),
        )
