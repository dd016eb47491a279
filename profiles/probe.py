"""A probe as written: one way of asking a model to repeat a token."""

from typing import Literal

from pydantic import BaseModel, Field, field_validator

from glitchprober.profiles.reading import FOLDER, ProfileError, read_record, typed_path, user_folder

SLOT = "{token}"
Match = Literal["starts", "contains", "verbatim", "spelling", "length"]

MAIN_PROBES = ("echo", "paper", "paper-literal", "authors")
TASK_PROBES = ("spell", "length")  # these ask for something other than the token itself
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
    """A built-in name never means one of the user's probes."""
    built_in = MAIN_PROBES + CONFIRMATION_PROBES + TASK_PROBES
    named = {path.stem: path for path in sorted(user_folder().glob("probes/[!.]*.toml"))}
    named |= {name: FOLDER / "probes" / f"{name}.toml" for name in built_in}
    path = named.get(name_or_file) or typed_path(name_or_file)
    if not path.exists():
        raise ProfileError(
            f"There is no probe or file '{name_or_file}'. "
            f"Give a TOML file or one of: {', '.join(named)}."
        )
    return read_record(ProbeSpec, path)


def common_words() -> list[str]:
    """Everyday English words, on which a fit probe passes."""
    return (FOLDER / "probes" / "common-words.txt").read_text("utf-8").split()
