"""The texts that a diagnosis puts to a model."""

from pydantic import BaseModel

from glitchprober.profiles.reading import FOLDER, read_record


class Carrier(BaseModel, frozen=True, extra="forbid"):
    """Running text that repeats a token. See carriers.toml."""

    name: str
    pattern: str = ""
    opening: str
    between: str
    times: int = 3


class _Carriers(BaseModel, frozen=True, extra="forbid"):
    name: str
    carriers: list[Carrier]


class Texts(BaseModel, frozen=True, extra="forbid"):
    name: str
    round_trip: str
    questions: list[str]
    passages: list[str]


def load_carriers() -> list[Carrier]:
    return read_record(_Carriers, FOLDER / "diagnosis" / "carriers.toml").carriers


def load_texts() -> Texts:
    return read_record(Texts, FOLDER / "diagnosis" / "texts.toml")
