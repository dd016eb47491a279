"""Wording that the commands and the app share."""

import time
from collections.abc import Mapping
from pathlib import Path

from glitchprober.engine.escapes import printable
from glitchprober.engine.jobs.progress import Progress, Stage, gigabytes
from glitchprober.engine.records.diagnosis import Cause
from glitchprober.engine.runs.manifest import Control, Manifest
from glitchprober.engine.runs.metrics import Confusion
from glitchprober.engine.settings import EXECUTION_SETTINGS, as_options

STAGE_NAMES: dict[Stage, str] = {
    "find": "Finding the model",
    "download": "Downloading",
    "load": "Loading",
    "read": "Reading the data",
    "checkup": "Checking the model",
    "control": "Control check",
    "suspects": "Suspects",
    "sample": "Labeling sample",
    "screen": "Screening",
    "classify": "Fitting the SVM",
    "hunt": "Hunting",
    "drift": "Testing moved rows",
    "capture": "Reading features",
    "ablate": "Ablations",
    "tasks": "Benchmark tasks",
    "train": "Fine-tuning",
    "write": "Writing contexts",
    "calibrate": "Calibrating",
    "repair": "Repairing",
    "score": "Scoring",
    "save": "Saving",
}
VERDICT_MEANINGS = {
    "normal": "repeated correctly in the scan's probe",
    "fragile": "fails the scan's probe, but is not shown to be broken",
    "glitch": "fails the scan's probe, and is broken",
    "untestable": "a control token, part of a character, blank, or padding",
    "unchecked": "not tested yet, or left out by the strategy or --ids",
}
CAUSE_MEANINGS: dict[Cause, str] = {
    "untrained": "the model neither reads nor writes it",
    "unreadable": "the model can write it, but not read it",
    "unspeakable": "the model reads it, but cannot write it",
    "intrusive": "the model writes it where it does not belong",
    "non-finite": "its row holds NaN or infinity",
}
FEATURE_SET_NAMES = {
    "extended": "extended",
    "no-logprob": "extended, no log-prob",
    "paper": "the paper's",
}


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60:02d} min"
    return f"{minutes} min {rest:02d} s" if minutes else f"{rest} s"


def percent(share: float | None) -> str:
    return "n/a" if share is None else f"{share:.1%}"


def amount(stage: Stage, done: int, total: int) -> str:
    """How far a stage is, in its own unit. Empty for a stage that has none."""
    if stage == "hunt":  # it tests until its clusters settle
        return f"{done:,} tested"
    if not total or stage in ("find", "load", "classify", "save"):
        return ""
    if stage == "download":
        return f"{done / 1e6:,.0f}/{total / 1e6:,.0f} MB"
    return f"{done:,}/{total:,}"


def pace(progress: Progress) -> str:
    if progress.rate is None or progress.seconds_left is None:
        return ""
    digits = 1 if progress.rate < 10 else 0
    return f"{progress.rate:,.{digits}f} tokens/s, {duration(progress.seconds_left)} left"


def activity(progress: Progress) -> str:
    """What a running job is doing, on one line."""
    how_far = amount(progress.stage, *progress.stages.get(progress.stage, (0, 0)))
    stage = f"{STAGE_NAMES[progress.stage]} {how_far}".strip()
    return ", ".join(filter(None, [stage, pace(progress)]))


def hardware(progress: Progress) -> str:
    memory = f"{gigabytes(progress.memory)} in use" if progress.memory else ""
    return ", ".join(filter(None, [progress.device, memory]))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def chance(probability: float) -> str:
    if probability >= 0.001:
        return f"{probability:.1%}"
    if probability < 1e-9:
        return "under 1 in a billion"
    return f"1 in {float(f'{1 / probability:.2g}'):,.0f}"


def tally(counts: dict[str, int]) -> str:
    order = ("glitch", "fragile", "normal", "untestable", "unchecked")
    return ", ".join(f"{counts[name]:,} {name}" for name in order if counts[name])


def control(result: Control) -> str:
    return f"{printable(result.probe)} {result.rate:.0%}{'' if result.fit else ' (unfit)'}"


def caveat(manifest: Manifest) -> str:
    """Follows every figure of a scan whose probe failed the control check."""
    result = manifest.controls[0]
    return "" if result.fit else f" [unfit probe: passes {result.rate:.0%} of common words]"


def options(values: Mapping[str, object]) -> str:
    """On one line, with long lists of ids cut short."""
    shown = (text if len(text) <= 40 else f"{text[:39]}…" for text in as_options(values))
    return printable(" ".join(shown))


def origin(manifest: Manifest) -> str:
    """When a run began, and what sets it apart from a default scan."""
    changed = manifest.settings.model_dump(exclude_defaults=True, exclude=EXECUTION_SETTINGS)
    began = time.strftime("%Y-%m-%d %H:%M", time.localtime(manifest.created))
    return f"{began} {options(changed)}".strip()


def profile_saved(path: Path) -> str:
    return printable(f"Saved {path}. New runs of this model use it: scan with --fresh.")


def quality(confusion: Confusion) -> str:
    return f"recall {percent(confusion.recall)}, precision {percent(confusion.precision)}"
