"""A probe as written: one way of asking a model to repeat a token."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, field_validator

from profiles.reading import FOLDER, ProfileError, read_record

SLOT = "{token}"
Match = Literal["starts", "contains", "verbatim"]

MAIN_PROBES = ("echo", "paper", "paper-literal", "authors")
# In order of preference. A later one stands in where the model cannot do an earlier one.
CONFIRMATION_PROBES = ("copy", "arrow", "tags", "code")


class ProbeSpec(BaseModel, frozen=True, extra="forbid", strict=True):
    name: str
    description: str = ""
    template: str
    chat: bool = False
    prefill: str = ""
    max_new_tokens: int = Field(default=10, ge=1, le=256)
    match: Match = "contains"

    @field_validator("template")
    @classmethod
    def _one_slot(cls, template: str) -> str:
        if (slots := template.count(SLOT)) != 1:
            raise ValueError(f"needs {SLOT} exactly once, and has it {slots} times")
        return template

    @field_validator("prefill")
    @classmethod
    def _no_slot(cls, prefill: str) -> str:
        if SLOT in prefill:
            raise ValueError(f"cannot hold {SLOT}, which belongs in the template")
        return prefill


def load_probe(name_or_file: str) -> ProbeSpec:
    built_in = MAIN_PROBES + CONFIRMATION_PROBES
    if name_or_file in built_in:
        return read_record(ProbeSpec, FOLDER / "probes" / f"{name_or_file}.toml")
    path = Path(name_or_file).expanduser()
    if not path.exists():
        raise ProfileError(
            f"There is no probe or file '{name_or_file}'. "
            f"Give a TOML file or one of: {', '.join(built_in)}."
        )
    return read_record(ProbeSpec, path)


def common_words() -> list[str]:
    """Everyday English words, on which a fit probe passes."""
    return (FOLDER / "probes" / "common-words.txt").read_text("utf-8").split()
