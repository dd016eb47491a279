"""Reads a TOML file into a typed record."""

import os
import tomllib
from pathlib import Path
from typing import TypeVar

from platformdirs import user_config_path
from pydantic import BaseModel, ValidationError

FOLDER = Path(__file__).parent
MAX_FILE_BYTES = 1 << 20

Record = TypeVar("Record", bound=BaseModel)


class ProfileError(ValueError):
    """A probe or profile cannot be used. The message names the file and the cause."""


def user_folder() -> Path:
    """Holds the user's own `models` and `probes`."""
    return user_config_path("glitchprober", appauthor=False)


def typed_path(text: str | Path) -> Path:
    """With `~` expanded as a shell would: pathlib's own raises on an unknown user."""
    return Path(os.path.expanduser(text))  # noqa: PTH111


def describe(error: ValidationError) -> list[tuple[str, str]]:
    """Each fault as (field, cause), without pydantic's framing."""
    return [
        (".".join(map(str, fault["loc"])), fault["msg"].removeprefix("Value error, "))
        for fault in error.errors()
    ]


def read_record(kind: type[Record], path: Path) -> Record:
    """The record in `path`, named after the file unless it names itself."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ProfileError(f"{path} is larger than 1 MiB, the limit for this kind of file.")
        return kind.model_validate({"name": path.stem} | tomllib.loads(path.read_text("utf-8-sig")))
    except OSError as error:
        raise ProfileError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise ProfileError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise ProfileError(f"{path} is not valid TOML: {error}.") from error
    except ValidationError as error:
        faults = "; ".join(f"{field}: {cause}" for field, cause in describe(error))
        raise ProfileError(f"{path}: {faults}.") from error
