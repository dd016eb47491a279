"""What is recorded about a finished fix."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator

from glitchprober.engine.settings import FixSettings

TeacherKind = Literal["spelling", "text", "end-of-text", "reference", "itself"]


def _without_retired(settings: Any) -> Any:
    """Version 0.1.0 stored one more setting."""
    if isinstance(settings, dict):
        return {name: value for name, value in settings.items() if name != "sway_limit"}
    return settings


StoredSettings = Annotated[FixSettings, BeforeValidator(_without_retired)]


class Measures(BaseModel, frozen=True):
    """Of one token, on contexts and prompts that it was not trained on."""

    distance: float  # KL divergence of the predictions after it from its teacher's, in nats
    copied: float  # the probability of its text where a prompt asks for it
    intrusion: float  # its mean probability in ordinary text


class TokenScore(BaseModel, frozen=True):
    id: int
    teacher: TeacherKind
    before: Measures | None  # None if its rows were not finite
    after: Measures


class PassRates(BaseModel, frozen=True):
    """On one probe, as shares. `before` and `after` are those of the patched tokens."""

    probe: str
    before: float
    after: float
    normal: float | None
    after_all: float  # of all tokens that were to be repaired, those left alone included
    after_undertrained: float | None  # likewise, of the under-trained ones among them


class Harm(BaseModel, frozen=True):
    loss_ratio: float  # fixed over original, on the same text
    after_patch_nats: float  # mean rise in the loss of the token after a patched one
    occurrences: int


class LeftAlone(BaseModel, frozen=True):
    id: int
    reason: str


class Scorecard(BaseModel, frozen=True):
    method: str
    created: float
    settings: StoredSettings
    patched: list[int]
    tokens: list[TokenScore] = []  # from the gate of `embedding`
    left_alone: list[LeftAlone]
    skipped: list[LeftAlone] = []  # named by --ids, and not of the group to repair
    calibration: list[int]  # tuned on, and so in none of the rates
    held_out: list[PassRates]
    repair_rate: float | None  # the paper's: of all tokens to repair, on the scan's probe
    normal_broken: float | None
    harm: Harm  # the worst loss ratio, and the rise over all texts
    harm_by_text: dict[str, Harm]
    parameters: dict[str, float]  # what the method tuned
