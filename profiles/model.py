"""Key layers: where in a model the paper reads its features."""

from collections.abc import Mapping

from pydantic import BaseModel

from profiles.reading import FOLDER, read_record

# The paper's layers 19 to 28 of 32, as shares of the depth.
RELATIVE_START, RELATIVE_END = 19 / 32, 29 / 32


class ModelProfile(BaseModel, frozen=True, extra="forbid"):
    name: str
    config: dict[str, str | int]
    first_key_layer: int
    last_key_layer: int


def default_key_layers(config: Mapping[str, object], depth: int) -> list[int]:
    """From the profile that matches the model's config, else at the paper's relative depth."""
    for path in sorted((FOLDER / "models").glob("*.toml")):
        profile = read_record(ModelProfile, path)
        if all(config.get(key) == value for key, value in profile.config.items()):
            return list(range(profile.first_key_layer, profile.last_key_layer + 1))
    start = min(round(depth * RELATIVE_START), depth - 1)
    return list(range(start, max(round(depth * RELATIVE_END), start + 1)))
