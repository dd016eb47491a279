"""What a diagnosis says: of one token its cause, and of the whole model its findings."""

from typing import Literal

from pydantic import BaseModel

Cause = Literal["non-finite", "intrusive", "untrained", "unreadable", "unspeakable"]  # worst first
FindingKind = Literal[  # worst first
    "tokenizer-mismatch",
    "non-finite",
    "intrusive-token",
    "ids-beyond-matrix",
    "template-untrained",
    "stop-token-masked",
    "stop-token-missing",
    "marker-in-message",
    "head-retied",
    "stop-id-mismatch",
    "never-stops",
    "drifted-tokens",
    "broken-tokens",
]


class Likeness(BaseModel, frozen=True):
    spelling: list[int]  # empty if no other tokens spell it
    neighbours: list[tuple[int, float]]  # by their input rows' cosine, around the mean row


class Diagnosis(BaseModel, frozen=True):
    """Of a token that gave reason for a closer look. What was not measured is None."""

    cause: Cause | None = None
    text_probability: float | None = None  # of its own id in running text, at best
    reading: float | None = None  # see spelling_test.py
    writing: float | None = None
    likeness: Likeness | None = None  # of a broken token


class Finding(BaseModel, frozen=True):
    kind: FindingKind
    severity: Literal["error", "warning"] = "error"
    ids: list[int] = []
    message: str
    advice: str


class StopReply(BaseModel, frozen=True):
    """A chat model's reply to one question of the stop check."""

    text: str
    end_id: int | None  # the stop or end-of-turn token that it ended with, if it ended


class Checkup(BaseModel, frozen=True):
    """What is learned of a model before its vocabulary is scanned."""

    findings: list[Finding] = []  # those that need no verdicts
    diagnoses: dict[int, Diagnosis] = {}  # of control tokens, intruders and non-finite rows
    frequent_ids: list[int] = []  # likely in ordinary text, rightly or not
    answers: list[StopReply] = []
    running_text_fits: bool = False  # the control checks of these two tests
    spelling_test_fits: bool = False
