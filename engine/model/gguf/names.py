"""The names that GGUF files go by: a split file's parts, a choice among several, Ollama's."""

import os
import re
from pathlib import Path

import orjson

from glitchprober.engine.errors import InputError
from glitchprober.profiles.reading import typed_path

OLLAMA_REGISTRY = ["registry.ollama.ai", "library"]  # what a short name leaves out
OLLAMA_LAYER = "application/vnd.ollama.image."
SPLIT = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})\.gguf", re.DOTALL)
LISTED = 30


def has_gguf_ending(name: str) -> bool:
    return name.lower().endswith(".gguf")


def require_gguf(path: Path) -> None:
    try:
        start = b""
        if not path.exists() or path.is_file():  # a pipe would block
            with path.open("rb") as file:
                start = file.read(32)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer. Fetch the file itself: git lfs pull")
    if not start.startswith(b"GGUF"):
        raise InputError(
            f"{path} is not a GGUF file. Give one, or the folder with the model's config.json."
        )


def parts_of(name: str) -> list[str]:
    """All the parts of a split file, given any of them. Another file is its only part."""
    match = SPLIT.fullmatch(name)
    if not match or not int(match[3]):
        return [name]
    return [f"{match[1]}-{n:05d}-of-{match[3]}.gguf" for n in range(1, int(match[3]) + 1)]


def model_names(names: list[str]) -> list[str]:
    """The first part of each model among these files. A vision projector is no model."""
    files = (name for name in names if has_gguf_ending(name) and "mmproj" not in name.lower())
    return sorted({parts_of(name)[0] for name in files})


def choose_file(place: str, names: list[str], wanted: str) -> str:
    """`wanted` is a file's name, a quantization such as Q4_K_M, or empty."""
    models = model_names(names)
    if has_gguf_ending(wanted):
        fitting = [name for name in models if name == parts_of(wanted)[0]]
    else:
        tag = re.compile(rf"(^|[-./]){re.escape(wanted)}[-.]", re.IGNORECASE)
        fitting = [name for name in models if not wanted or tag.search(name)]
    if len(fitting) == 1:
        return fitting[0]
    if not models:
        raise InputError(f"{place} has no config.json and no GGUF file, so it holds no model.")
    offered = fitting or models
    raise InputError(
        f"{place} has {'several GGUF files' if fitting else f'no GGUF file {wanted}'}. Name one, "
        f"as in {place}/{offered[0]}. It has: {', '.join(offered[:LISTED])}."
    )


def ollama_models() -> dict[str, Path]:
    """The manifest of each model that Ollama has here, by the name that `ollama list` shows."""
    chosen = os.environ.get("OLLAMA_MODELS")
    stores = [chosen] if chosen else ["/usr/share/ollama/.ollama/models", "~/.ollama/models"]
    models = {}
    for store in stores:
        with_tags = typed_path(store).glob("manifests/*/*/*/[!.]*")
        for manifest in with_tags if os.access(typed_path(store), os.R_OK) else ():
            *parts, tag = manifest.parts[-4:]
            for default in OLLAMA_REGISTRY:
                if parts[0] != default:
                    break
                parts.pop(0)
            models[f"{'/'.join(parts)}:{tag}"] = manifest
    return models


def find_ollama_name(typed: str) -> str | None:
    """Ollama ignores case, and the tag `latest` may be left out."""
    forms = typed.lower(), f"{typed.lower()}:latest"
    return next((name for name in ollama_models() if name.lower() in forms), None)


def ollama_blob(name: str) -> Path:
    """The model's GGUF file, which is named by its hash."""
    manifest = ollama_models().get(name)
    if manifest is None:
        raise InputError(f"Ollama has no model {name} here. `ollama pull {name}` fetches it.")
    try:
        layers = orjson.loads(manifest.read_bytes())["layers"]
        digests = {layer["mediaType"]: layer["digest"] for layer in layers}
        digest: str = digests[f"{OLLAMA_LAYER}model"]
        if not re.fullmatch("sha256:[0-9a-f]{64}", digest):
            raise ValueError(digest)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{manifest} names no GGUF file on this machine.") from error
    if f"{OLLAMA_LAYER}adapter" in digests:
        raise InputError(f"{name} has a LoRA adapter. Serve it with llama.cpp, and use --server.")
    return manifest.parents[4] / "blobs" / digest.replace(":", "-")
