"""Turns what a user asks of a fix into its plan: which tokens, and with what help."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from glitchprober.engine.data.keep import read_keep_files
from glitchprober.engine.errors import InputError
from glitchprober.engine.model.source import resolve
from glitchprober.engine.records.drift import Drift, Side
from glitchprober.engine.records.vocabulary import Verdict
from glitchprober.engine.runs.comparison import drift_record
from glitchprober.engine.runs.fixes import FixPlan, tokens_to_fix
from glitchprober.engine.runs.results import Results
from glitchprober.engine.settings import FixSettings, expand_ranges
from glitchprober.engine.steps import Steps

NAMED = 5  # ids in a message, for each reason
LONGEST_MEANING = 2000  # characters


@dataclass(frozen=True)
class FixRequest:
    settings: FixSettings
    keep: Sequence[Path] = ()
    save: Path | None = None
    reference: str | None = None  # --from
    meanings: Sequence[str] = ()  # --as, each ID=TEXT
    fresh: bool = False


def make_plan(request: FixRequest, results: Results) -> Steps[FixPlan]:
    settings = request.settings
    if settings.method != "embedding" and (request.reference is not None or request.meanings):
        raise InputError("--from and --as choose new embedding rows. Use --method embedding.")
    meanings = _meanings(request.meanings, len(results.vocabulary))
    reference = None if request.reference is None else (yield from _reference(request.reference))
    drifted = _drifted(results, settings, reference[1]) if reference else {}
    tokens = list(dict.fromkeys([*meanings, *tokens_to_fix(results, settings), *drifted]))
    skipped = _skipped(results, settings, tokens)
    if not tokens:
        raise InputError(_nothing_to_fix(results, settings, skipped))
    return FixPlan(
        settings=settings,
        tokens=tokens,
        skipped=skipped,
        keep=read_keep_files(list(request.keep), results.run),
        meanings=meanings,
        reference=reference,
        drifted=drifted,
    )


def _meanings(typed: Sequence[str], count: int) -> dict[int, str]:
    meanings: dict[int, str] = {}
    for entry in typed:
        match = re.fullmatch(rf"\s*#?([0-9]{{1,9}})\s*=(.{{1,{LONGEST_MEANING}}})", entry, re.S)
        if not match or entry != entry.encode(errors="replace").decode():
            raise InputError("--as takes a token's id and a short text, as in --as '49152= Paris'.")
        token, text = int(match[1]), match[2]
        if token >= count:
            raise InputError(f"--as names id {token}, but this model has only 0 to {count - 1}.")
        if meanings.setdefault(token, text) != text:
            raise InputError(f"--as gives id {token} two texts. Choose one.")
    return dict(sorted(meanings.items()))


def _reference(name: str) -> Steps[tuple[str, str]]:
    source = yield from resolve(name)
    if source.base is not source:
        raise InputError(f"--from takes a whole model, and {name} is an adapter. Give its base.")
    return source.name, source.revision


def _drifted(results: Results, settings: FixSettings, revision: str) -> dict[int, list[Side]]:
    drift = results.run.read_record(drift_record(revision), Drift) or Drift()
    count = len(results.vocabulary)
    asked = set(expand_ranges(settings.ids, count, "ids")) if settings.ids else range(count)
    sides: dict[int, list[Side]] = {}
    for row in drift.rows:
        if row.id in asked:
            sides.setdefault(row.id, []).append(row.side)
    return sides


def _skipped(results: Results, settings: FixSettings, tokens: list[int]) -> dict[int, str]:
    """Why each of the `--ids` is not among `tokens`."""
    if not settings.ids:
        return {}
    in_group = results.group(settings.tokens)

    def reason(token: int) -> str:
        verdict = Verdict(results.verdicts[token])
        if in_group[token]:
            return "untestable: only --method embedding repairs it"
        if verdict == Verdict.untestable:
            kind = results.vocabulary.reasons[token]
            return f"{kind}, not {settings.tokens}: --as gives it a meaning"
        if verdict == Verdict.unchecked:
            return "not scanned"
        if verdict == Verdict.normal:
            return "healthy"
        return f"{verdict.name}, not {settings.tokens}: --tokens failed takes it"

    asked = set(expand_ranges(settings.ids, len(in_group), "ids"))
    return {token: reason(token) for token in sorted(asked.difference(tokens))}


def _nothing_to_fix(results: Results, settings: FixSettings, skipped: dict[int, str]) -> str:
    message = f"Run {results.run.name} has no {settings.tokens} tokens"
    if not skipped:
        advice = " It has fragile ones: use --tokens failed." if results.counts["fragile"] else ""
        return f"{message}.{advice}"
    by_reason = defaultdict(list)
    for token, reason in skipped.items():
        by_reason[reason].append(str(token))
    parts = []
    for reason, ids in by_reason.items():
        more = f" and {len(ids) - NAMED:,} more" if len(ids) > NAMED else ""
        parts.append(f"{', '.join(ids[:NAMED])}{more} ({reason})")
    return f"{message} among those --ids. Skipped: {'; '.join(parts)}."
