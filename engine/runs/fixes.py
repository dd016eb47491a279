"""A run's repairs: for each fix a plan, checkpoints of its patches, and a scorecard."""

import hashlib
from dataclasses import dataclass, field

import numpy as np
import orjson
from pydantic import BaseModel

from engine.runs.folder import Run, pack, unpack
from engine.runs.results import Results
from engine.settings import FixSettings, expand_ranges
from engine.vocabulary import Floats


class FixPlan(BaseModel, frozen=True):
    settings: FixSettings
    tokens: list[int]
    keep: list[str]  # the user's text itself, so that a resume needs no files

    @property
    def name(self) -> str:
        digest = hashlib.sha256(orjson.dumps(self.model_dump())).hexdigest()
        return f"{self.settings.method}-{digest[:10]}"


class PendingFix(BaseModel, frozen=True):
    """The run's last job, while it is unfinished."""

    plan: FixPlan
    save: str | None


@dataclass(frozen=True)
class Repair:
    """What a method made of one token."""

    id: int
    reason: str | None = None  # why it is left alone
    spelling: list[int] = field(default_factory=list)  # other tokens that it is answered or read as
    share: float = 0.0  # the token's frequency in ordinary text
    next_nats: float = 0.0  # measured harm, right after the token
    total_nats: float = 0.0  # and over all the positions that were measured
    row: Floats | None = None

    @property
    def cost(self) -> float:
        """Expected rise in loss, in nats for each token of text."""
        return self.share * self.total_nats

    def left_alone(self, reason: str) -> "Repair":
        return Repair(self.id, reason)


class PassRates(BaseModel, frozen=True):
    """On one probe, as shares. `before` and `after` are those of the patched tokens."""

    probe: str
    before: float
    after: float
    normal: float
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
    settings: FixSettings
    patched: list[int]
    left_alone: list[LeftAlone]
    calibration: list[int]  # tuned on, and so in none of the rates
    held_out: list[PassRates]
    repair_rate: float | None  # the paper's: of all tokens to repair, on the scan's probe
    normal_broken: float | None
    harm: Harm  # the worst loss ratio, and the rise over all texts
    harm_by_text: dict[str, Harm]
    parameters: dict[str, float]  # what the method tuned


class Fix:
    """One fix's files."""

    def __init__(self, run: Run, name: str) -> None:
        self.run, self.name = run, name

    def file(self, part: str) -> str:
        return f"fixes/{self.name}/{part}"

    def write_repairs(self, part: str, repairs: list[Repair]) -> None:
        about = [{k: v for k, v in vars(repair).items() if k != "row"} for repair in repairs]
        learned = [repair for repair in repairs if repair.row is not None]
        ids, rows = np.array([r.id for r in learned]), np.array([r.row for r in learned])
        self.run.write(self.file(part), about=pack(about), ids=ids, rows=rows)

    def read_repairs(self, part: str) -> list[Repair] | None:
        if (stored := self.run.read(self.file(part))) is None:
            return None
        rows = dict(zip(stored["ids"].tolist(), stored["rows"], strict=True))
        return [Repair(**about, row=rows.get(about["id"])) for about in unpack(stored["about"])]

    def write_plan(self, plan: FixPlan) -> None:
        self.run.write_record(self.file("plan"), plan)

    def read_plan(self) -> FixPlan | None:
        return self.run.read_record(self.file("plan"), FixPlan)

    def write_scorecard(self, scorecard: Scorecard) -> None:
        self.run.write_record(self.file("scorecard"), scorecard)

    def read_scorecard(self) -> Scorecard | None:
        return self.run.read_record(self.file("scorecard"), Scorecard)


def tokens_to_fix(results: Results, settings: FixSettings) -> list[int]:
    """The worst first."""
    chosen = results.group(settings.tokens) & results.tested
    if settings.ids:
        chosen &= np.isin(range(len(chosen)), expand_ranges(settings.ids, len(chosen), "ids"))
    order = results.worst_first()
    return [int(token) for token in order[chosen[order]]]


def kept_text(run: Run) -> list[str]:
    """What the user asked the run's fixes to leave unharmed."""
    plans = (
        Fix(run, path.parent.name).read_plan()
        for path in sorted(run.path.glob("fixes/*/plan.json"))
    )
    return list(dict.fromkeys(piece for plan in plans if plan for piece in plan.keep))


def finished_fixes(run: Run) -> list[tuple[Fix, Scorecard]]:
    """Newest first."""
    fixes = (Fix(run, path.parent.name) for path in run.path.glob("fixes/*/scorecard.json"))
    scored = ((fix, fix.read_scorecard()) for fix in fixes)
    return sorted(((f, card) for f, card in scored if card), key=lambda pair: -pair[1].created)
