"""One question in the fix-test console, and its answer so far."""

from typing import Literal

from pydantic import BaseModel

from glitchprober.engine.settings import MethodName


class Question(BaseModel, frozen=True):
    text: str | None = None  # a token's text, or any text
    id: int | None = None
    method: MethodName = "embedding"
    probe: str | None = None  # by default the scan's
    prompt: str | None = None  # a template of the user's own, in place of a probe
    chat: bool = False  # put that template in the model's chat template


class Side(BaseModel, frozen=True):
    reply: str = ""
    passed: bool | None = None  # once the reply to a probe is complete
    is_cut: bool = False  # the model would have gone on


class Confirmation(BaseModel, frozen=True):
    """Whether each model passes one of the run's other probes."""

    name: str
    original: bool | None = None
    fixed: bool | None = None


class Sentence(BaseModel, frozen=True):
    """Ordinary text that holds the token, and how each model goes on from it."""

    text: str
    original: str = ""
    fixed: str = ""


class Answer(BaseModel, frozen=True):
    text: str
    ids: list[int]  # what the text tokenizes to
    nearest: list[int] = []  # vocabulary entries that the user may have meant
    mode: Literal["probed", "continued", "answered"] = "probed"  # the last two: of a sentence
    probe: str = ""
    confirmation: list[Confirmation] = []
    original: Side = Side()
    fixed: Side = Side()
    sentences: list[Sentence] = []
    patched: list[int] = []
    outdated: list[int] = []  # patched by version 0.1.0, and never put to today's gate
    left_alone: dict[int, str] = {}  # with the reason
