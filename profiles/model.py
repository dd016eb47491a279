"""Key layers: where in a model the paper reads its features."""

import json
import re
from collections.abc import Mapping
from pathlib import Path

from pydantic import BaseModel, Field

from glitchprober.profiles.reading import FOLDER, ProfileError, read_record, user_folder

# The paper's layers 19 to 28 of 32, as shares of the depth.
RELATIVE_START, RELATIVE_END = 19 / 32, 29 / 32
# What tells one model's shape from another's. Fine-tunes share these with their base.
MATCHED_FIELDS = (
    "model_type",
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "vocab_size",
)


class ModelProfile(BaseModel, frozen=True, extra="forbid"):
    name: str
    config: dict[str, str | int] = Field(min_length=1)
    first_key_layer: int = Field(ge=0)
    last_key_layer: int


def default_key_layers(config: object, depth: int) -> list[int]:
    """From the profile that matches the model's config, the user's own first, else at the paper's
    relative depth."""
    for folder in (user_folder(), FOLDER):
        for path in sorted((folder / "models").glob("[!.]*.toml")):
            profile = read_record(ModelProfile, path)
            if all(getattr(config, key, None) == value for key, value in profile.config.items()):
                if not profile.first_key_layer <= profile.last_key_layer < depth:
                    raise ProfileError(f"{path}: the key layers must lie in 0 to {depth - 1}.")
                return list(range(profile.first_key_layer, profile.last_key_layer + 1))
    return layers_at_relative_depth(depth)


def layers_at_relative_depth(depth: int) -> list[int]:
    start = min(round(depth * RELATIVE_START), depth - 1)
    return list(range(start, max(round(depth * RELATIVE_END), start + 1)))


def save_profile(config: Mapping[str, str | int], layers: list[int]) -> Path:
    """One file for each shape, in the user's folder."""
    name = re.sub(r"\W+", "-", "-".join(map(str, config.values())))
    path = user_folder() / "models" / f"{name}.toml"
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = [f"first_key_layer = {layers[0]}", f"last_key_layer = {layers[-1]}", "", "[config]"]
    lines += [f"{key} = {json.dumps(value)}" for key, value in config.items()]
    path.write_text("\n".join([*lines, ""]), encoding="utf-8")
    return path
