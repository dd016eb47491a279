"""How a job is getting on. The engine thread replaces the snapshot; anyone may read it."""

import time
from typing import Literal

from pydantic import BaseModel

from glitchprober.engine.records.diagnosis import Finding

State = Literal["running", "interrupted", "failed", "finished"]
Stage = Literal[
    "find",
    "download",
    "load",
    "read",
    "checkup",
    "control",
    "suspects",
    "sample",
    "screen",
    "classify",
    "hunt",
    "drift",
    "capture",
    "ablate",
    "tasks",
    "train",
    "write",
    "calibrate",
    "repair",
    "score",
    "save",
]


class Exchange(BaseModel, frozen=True):
    """A token that was just tested."""

    id: int
    reply: str
    passed: bool


class Progress(BaseModel, frozen=True):
    model: str = ""
    run: str | None = None  # the run's folder, once it is known
    state: State = "running"
    following: bool = False  # another process does the work
    stage: Stage = "find"
    stages: dict[Stage, tuple[int, int]] = {}  # (done, total): bytes to download, else tokens
    rate: float | None = None  # tokens a second
    seconds_left: float | None = None
    device: str = ""
    memory: int = 0  # bytes in use on the device
    forward: str = ""
    notes: tuple[str, ...] = ()  # things to tell the user once, oldest first
    findings: tuple[Finding, ...] = ()  # those made before the scan, which may stop it
    recent: tuple[Exchange, ...] = ()
    fix: str | None = None  # the name of the fix that the job makes
    saved: str | None = None  # where it has saved the model
    checkpoint_time: float | None = None
    load_seconds: float = 0.0
    error: str | None = None
    bad_input: bool = False  # the error is the user's to mend


class Reporter:
    def __init__(self, model: str = "") -> None:
        self.snapshot = Progress(model=model)
        self.started = time.monotonic()

    def update(self, **changes: object) -> None:
        self.snapshot = self.snapshot.model_copy(update=changes)

    def stage(self, stage: Stage, done: int = 0, total: int = 0) -> None:
        self.update(stage=stage, stages=self.snapshot.stages | {stage: (done, total)})

    def note(self, message: str) -> None:
        self.update(notes=tuple(dict.fromkeys([*self.snapshot.notes, message])))


def gigabytes(count: float) -> str:
    return f"{count / 1e9:.1f} GB"
