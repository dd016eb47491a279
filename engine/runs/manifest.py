"""Everything that makes a resumed scan the same scan. Written once, before the first block."""

from typing import Literal

from pydantic import BaseModel

from glitchprober.engine.records.diagnosis import Checkup
from glitchprober.engine.records.probe import Probe
from glitchprober.engine.settings import DtypeName, Settings

KIND = "glitchprober-run"
FORMAT_VERSION = 2

BlockStage = Literal["suspects", "sample", "screen", "hunt"]


class Block(BaseModel, frozen=True):
    """The unit of work and of checkpointing."""

    stage: BlockStage
    ids: list[int]  # none in a hunt, which chooses them as it goes
    fits_pca: bool = False


class Control(BaseModel, frozen=True):
    """How a probe did on common words."""

    probe: str
    passed: int
    tested: int
    fit: bool

    @property
    def rate(self) -> float:
        return self.passed / self.tested

    def __str__(self) -> str:
        return f"{self.probe} passes {self.passed} of {self.tested} common words ({self.rate:.0%})"


class Manifest(BaseModel, frozen=True):
    kind: str = KIND
    format_version: int = FORMAT_VERSION
    created: float
    model: str
    revision: str
    dtype: DtypeName | Literal["unknown"]  # on a server
    forward: str
    settings: Settings
    probe: Probe
    confirmation: list[Probe]
    controls: list[Control]  # the scan's probe first
    checkup: Checkup | None = None  # format 1 has none
    checks_key: str | None = None  # see detect/checks.py
    key_layers: list[int]
    hook_points: list[str]  # empty when the scan has no classifier
    no_classifier: str | None = None  # and why, if the strategy has one
    notes: list[str]
    rows: int
    untestable: int
    blocks: list[Block]

    @property
    def probes(self) -> list[Probe]:
        return [self.probe, *self.confirmation]
