"""A run's repairs: for each fix a plan, checkpoints of its patches, and a scorecard."""

import hashlib
import shutil
from dataclasses import dataclass, field

import numpy as np
from pydantic import BaseModel

from glitchprober.engine.records.drift import Side
from glitchprober.engine.records.vocabulary import Floats
from glitchprober.engine.runs.folder import Run, pack, unpack
from glitchprober.engine.runs.results import Results
from glitchprober.engine.runs.scorecards import Scorecard, StoredSettings, TokenScore
from glitchprober.engine.settings import FixSettings, TrainingSettings, expand_ranges

METHOD_VERSION = 2  # part of a fix's name, so that an older method's results are never reused
# A repair's fields that are stored as arrays, with the names of their ids and their values.
ROW_ARRAYS = {"row": ("ids", "rows"), "output_row": ("output_ids", "output_rows")}


class FixPlan(BaseModel, frozen=True):
    settings: StoredSettings
    tokens: list[int]
    keep: list[str]  # the user's text itself, so that a resume needs no files
    skipped: dict[int, str] = {}  # named by --ids and not among `tokens`, with the reason
    meanings: dict[int, str] = {}  # from --as
    reference: tuple[str, str] | None = None  # from --from: a model and its revision
    drifted: dict[int, list[Side]] = {}  # rows that `compare` found to have drifted from it
    training: TrainingSettings = TrainingSettings()

    @property
    def name(self) -> str:
        digest = hashlib.sha256(f"{METHOD_VERSION} {self.model_dump_json()}".encode()).hexdigest()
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
    share: float = 0.0  # for split: the token's frequency in ordinary text
    next_nats: float = 0.0  # measured harm, right after the token
    total_nats: float = 0.0  # and over all the positions that were measured
    row: Floats | None = None  # of the input matrix
    output_row: Floats | None = None
    score: TokenScore | None = None  # from the gate

    @property
    def cost(self) -> float:
        """Expected rise in loss, in nats for each token of text."""
        return self.share * self.total_nats

    def left_alone(self, reason: str) -> "Repair":
        return Repair(self.id, reason)


class Fix:
    """One fix's files."""

    def __init__(self, run: Run, name: str) -> None:
        self.run, self.name = run, name

    def file(self, part: str) -> str:
        return f"fixes/{self.name}/{part}"

    def write_repairs(self, part: str, repairs: list[Repair]) -> None:
        about = []
        for repair in repairs:
            fields = {k: v for k, v in vars(repair).items() if k not in ROW_ARRAYS}
            about.append(fields | {"score": repair.score and repair.score.model_dump()})
        arrays = {}
        for name, (ids, rows) in ROW_ARRAYS.items():
            having = [repair for repair in repairs if getattr(repair, name) is not None]
            arrays[ids] = np.array([repair.id for repair in having])
            arrays[rows] = np.array([getattr(repair, name) for repair in having])
        self.run.write(self.file(part), about=pack(about), **arrays)

    def read_repairs(self, part: str) -> list[Repair] | None:
        if (stored := self.run.read(self.file(part))) is None:
            return None
        about = {fields["id"]: fields for fields in unpack(stored["about"])}
        for name, (ids, rows) in ROW_ARRAYS.items():
            for token, row in zip(stored.get(ids, ()), stored.get(rows, ()), strict=True):
                about[token][name] = row
        for fields in about.values():
            if fields.get("score"):
                fields["score"] = TokenScore(**fields["score"])
        return [Repair(**fields) for fields in about.values()]

    def delete(self) -> None:
        """The scorecard goes first, so that half a fix never counts as finished."""
        folder = self.run.path / self.file("")
        if folder.exists():
            (folder / "scorecard.json").unlink(missing_ok=True)
            shutil.rmtree(folder)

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
    chosen = results.group(settings.tokens).copy()
    if settings.method != "embedding":  # the others are for tokens that a probe can ask about
        chosen &= results.tested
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
