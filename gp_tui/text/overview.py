"""The answer to "is this model in trouble, and what do I do?", for the app and the reports."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from glitchprober.engine.escapes import printable
from glitchprober.engine.records.diagnosis import Finding, FindingKind
from glitchprober.engine.records.drift import totals_by_script
from glitchprober.engine.records.findings import fix_call
from glitchprober.engine.runs.results import Results
from glitchprober.engine.settings import GGUF
from glitchprober.gp_tui.text.phrases import CAUSE_MEANINGS, counted

Mood = Literal["error", "warning", "sound", "unknown"]
TROUBLES: dict[FindingKind, str] = {
    "tokenizer-mismatch": "its tokenizer does not fit it",
    "non-finite": "its weights hold NaN or infinity",
    "intrusive-token": "it writes tokens where they do not belong",
    "ids-beyond-matrix": "a token in use has no embedding row",
    "template-untrained": "its chat template uses broken tokens",
    "stop-token-masked": "the labels leave out the stop token",
    "stop-token-missing": "the data never shows a stop token",
    "marker-in-message": "a message in the data holds a chat marker",
    "head-retied": "its trained output rows are being lost",
    "stop-id-mismatch": "generation does not stop at the end of its turn",
    "never-stops": "it does not end its answers",
    "drifted-tokens": "moved rows have made tokens less likely",
    "broken-tokens": "the data holds broken tokens",
}
NAMED_TROUBLES, SCRIPTS = 2, 5
FORMAT_1 = "under-trained", "its embedding looks untrained"


class Health(NamedTuple):
    mood: Mood
    sentence: str


@dataclass(frozen=True)
class Listing:
    name: str
    meaning: str
    ids: list[int]


def short_name(model: str) -> str:
    return printable(model.rpartition("/")[2])


def trouble(model: str, findings: list[Finding]) -> Health | None:
    errors = list(dict.fromkeys(TROUBLES[f.kind] for f in findings if f.severity == "error"))
    if not errors:
        return None
    others = len(errors) - NAMED_TROUBLES
    more = f", with {counted(others, 'more error')}" if others > 0 else ""
    named = ", and ".join(errors[:NAMED_TROUBLES])
    return Health("error", f"{short_name(model)} is in trouble: {named}{more}.")


def health(results: Results) -> Health:
    manifest, name = results.manifest, short_name(results.manifest.model)
    if found := trouble(manifest.model, results.findings):
        return found
    if not manifest.controls[0].fit or not manifest.confirmation:
        return Health("unknown", f"{name} cannot be judged: it fails the tests on common words.")
    broken, unchecked = int(results.broken.sum()), results.counts["unchecked"]
    untested = f", and {unchecked:,} are not tested" if unchecked else ""
    if results.state == "running" and unchecked:
        untested += " yet"
    if broken:
        are, them = ("is", "it") if broken == 1 else ("are", "them")
        return Health(
            "warning",
            f"{name} works, but {broken:,} of its {manifest.rows:,} tokens {are} broken{untested}. "
            f"Text that holds {them} can get wrong or garbled replies.",
        )
    tested = counted(int(results.tested.sum()), "tested token")
    if unchecked or not manifest.checkup:
        return Health("unknown", f"{name} has no broken token among {tested}{untested}.")
    return Health("sound", f"{name} is healthy: it has no broken token among {tested}.")


def by_cause(results: Results, ids: list[int]) -> list[Listing]:
    """The largest group first."""
    groups = [
        Listing(cause or FORMAT_1[0], meaning, [t for t in ids if results.cause(t) == cause])
        for cause, meaning in [*CAUSE_MEANINGS.items(), (None, FORMAT_1[1])]
    ]
    return sorted((group for group in groups if group.ids), key=lambda group: -len(group.ids))


def by_script(results: Results, ids: list[int]) -> str:
    totals = sorted(totals_by_script(ids, results.vocabulary.texts), key=lambda total: -total.lost)
    parts = [f"{total.script} {total.lost:,} of {total.tokens:,}" for total in totals[:SCRIPTS]]
    if others := sum(total.lost for total in totals[SCRIPTS:]):
        parts.append(f"others {others:,}")
    return ", ".join(parts)


def token_to_try(results: Results) -> int | None:
    """The worst that one might meet in text."""
    broken = results.broken_ids
    return next((token for token in broken if results.tested[token]), next(iter(broken), None))


def place_to_save(results: Results) -> Path:
    """A name that is free, in the current folder."""
    name = Path(results.manifest.model).name.replace(":", "-").removesuffix(".gguf")
    return free_name(f"{name}-fixed", ".gguf" if results.manifest.revision.startswith(GGUF) else "")


def free_name(stem: str, ending: str) -> Path:
    path, number = Path(stem + ending), 1
    while path.exists():
        number += 1
        path = Path(f"{stem}-{number}{ending}")
    return path


def next_steps(results: Results) -> list[str]:
    """Commands stand in backticks."""
    run, steps = shlex.quote(results.run.name), []
    if len(results.labelled) < len(results.manifest.blocks):
        steps.append(f"Finish the scan: `glitchprober resume {run}`")
    token = token_to_try(results)
    if token is None:
        return steps
    if results.has_weights:
        steps.append(f"See a broken token, and its repair: `glitchprober try {run} --id {token}`")
    return [
        *steps,
        f"Look for them in your data: `glitchprober check {run} FILE`",
        f"Repair them, and save the model: {fix_call(results.subject)}",
        f"Or keep a server from writing them: `glitchprober export {run} --format logit-bias`",
    ]
