"""Which model a name or folder means, pinned so that a changed model is never mistaken for it."""

import fnmatch
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson
import xxhash

from glitchprober.engine.errors import InputError, first_line
from glitchprober.engine.settings import IN_MEMORY
from glitchprober.engine.steps import Steps, finish, in_background, result_of
from glitchprober.profiles.reading import typed_path

# Files that decide how a model behaves. Notes or exports saved beside them change nothing.
WEIGHT_FILES = ("model*.safetensors*", "pytorch_model*.bin*")  # in order of preference
SUPPORT_FILES = (
    "config.json",
    "adapter_config.json",
    "adapter_model.*",
    "generation_config.json",
    "tokenizer*",
    "vocab.*",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.*",
    "tekken.json",
    "*.model",
    "*.tiktoken",
)


@dataclass(frozen=True)
class InMemory:
    """What a caller of the Python API gives in place of a name."""

    model: Any
    tokenizer: Any


@dataclass(frozen=True)
class Source:
    name: str  # a Hugging Face name, an absolute path, or IN_MEMORY and a label
    revision: str  # the commit, or a fingerprint of the folder's files; see `base`

    @property
    def base(self) -> "Source":
        """The model under a LoRA adapter, whose revision goes on with that model's revision and
        name. Any other model is its own base."""
        _, *base = self.revision.split(" ", 2)
        return Source(base[1], base[0]) if base else self

    @property
    def is_folder(self) -> bool:
        return Path(self.name).is_absolute()

    @property
    def is_in_memory(self) -> bool:
        return self.name.startswith(IN_MEMORY)


def model_files(
    names: list[str], with_code: bool, path_of: Callable[[str], str | Path]
) -> list[str]:
    """Those of `names` that transformers loads: one set of weights, and what goes with it."""
    names = sorted(name for name in names if "/" not in name)
    weights = next(filter(None, (fnmatch.filter(names, kind) for kind in WEIGHT_FILES)), [])
    for index in fnmatch.filter(weights, "*.index.json"):  # whose shards may have any names
        # If it is damaged, loading says so.
        with suppress(ValueError, KeyError, TypeError, AttributeError):
            shards = orjson.loads(Path(path_of(index)).read_bytes())["weight_map"].values()
            weights = sorted({*weights, *set(names).intersection(shards)})
    support = (*SUPPORT_FILES, "*.py") if with_code else SUPPORT_FILES
    return [n for n in names if any(fnmatch.fnmatch(n, kind) for kind in support)] + weights


def resolve(model: str) -> Steps[Source]:
    """The model as it is now."""
    model = model.strip()
    if not model:
        raise InputError("Name a model: a Hugging Face name or a folder.")
    folder = typed_path(model)
    if folder.is_dir():
        revision = yield from _fingerprint(folder)
        if not (folder / "config.json").is_file():
            base = yield from resolve(_base_name(folder))
            revision += f" {base.revision} {base.name}"
        return Source(str(folder.resolve()), revision)
    if folder.exists():
        raise InputError(f"{model} is a file. Give the folder that holds the model's config.json.")
    from huggingface_hub import errors, hf_hub_download  # slow, and a folder has no use for it

    # This also falls back to the cached revision when there is no network.
    request = in_background(lambda: hf_hub_download(model, "config.json"))
    try:
        return Source(model, Path((yield from result_of(request))).parent.name)
    except (OSError, ValueError, errors.EntryNotFoundError) as error:
        raise hub_refusal(model, error) from error


def present_revision(name: str) -> str | None:
    """That of the files on this machine, if there are any."""
    path = Path(name)
    if path.is_absolute():
        has_files = path.is_dir() and any(path.iterdir())
        return finish(resolve(name)).revision if has_files else None
    reference = _cache_folder(name) / "refs" / "main"
    return reference.read_text().strip() if reference.is_file() else None


def is_at_hand(source: Source) -> bool:
    """Whether it can be loaded without a download."""
    if source.base is not source and not is_at_hand(source.base):
        return False
    if source.is_folder:
        return Path(source.name).is_dir()
    snapshot = _cache_folder(source.name) / "snapshots" / source.revision
    return any(any(snapshot.glob(kind)) for kind in WEIGHT_FILES)


def _cache_folder(name: str) -> Path:
    return _hub_cache() / "--".join(["models", *name.split("/")])


def _hub_cache() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)


def _base_name(adapter: Path) -> str:
    file = adapter / "adapter_config.json"
    try:
        name = orjson.loads(file.read_bytes())["base_model_name_or_path"].strip()
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        name = ""
    if not name or (Path(name).is_dir() and not Path(name, "config.json").is_file()):
        raise InputError(f"{file} does not name a whole model in base_model_name_or_path.")
    return str(name)


def _fingerprint(folder: Path) -> Steps[str]:
    """Reads every byte, since a repair or a fine-tune may change a single row."""
    if not any((folder / name).is_file() for name in ("config.json", "adapter_config.json")):
        raise InputError(f"{folder} has no config.json, so it is not a transformers model folder.")
    digest = xxhash.xxh3_128()
    try:
        names = [path.name for path in folder.iterdir() if path.is_file()]
        for name in model_files(names, False, folder.joinpath):
            digest.update(os.fsencode(name))
            with (folder / name).open("rb") as file:
                while piece := file.read(1 << 24):
                    digest.update(piece)
                    yield
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error
    return digest.hexdigest()


def hub_refusal(model: str, error: BaseException) -> InputError:
    """Why Hugging Face did not hand over `model`, and the way out."""
    from huggingface_hub import errors

    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    if isinstance(error, errors.GatedRepoError):
        return InputError(
            f"{model} is gated. Accept its terms at https://huggingface.co/{model}, "
            "then sign in with `hf auth login` or set HF_TOKEN."
        )
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return InputError(f"{model} has no config.json, so it is not a transformers model.")
    if isinstance(error, errors.HFValidationError):
        return InputError(f"'{model}' is neither a folder nor a Hugging Face name (owner/model).")
    if isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403, 404):
        return InputError(
            f"There is no folder '{model}', and Hugging Face has no such model that you may read. "
            "Check the spelling; for a private model, sign in with `hf auth login`."
        )
    return InputError(
        f"{model} is not in the local cache, and fetching it failed ({first_line(error)}). "
        "Check the network, or give a model folder."
    )


def cached_models() -> list[str]:
    """Names of the causal language models in the Hugging Face cache."""
    names = set()
    for config in _hub_cache().glob("models--*/snapshots/*/config.json"):
        try:
            classes = str(orjson.loads(config.read_bytes()).get("architectures"))
        except (OSError, orjson.JSONDecodeError):
            continue  # another program's broken download
        has_weights = any(any(config.parent.glob(kind)) for kind in WEIGHT_FILES)
        if has_weights and ("ForCausalLM" in classes or "LMHeadModel" in classes):
            names.add(config.parents[2].name.removeprefix("models--").replace("--", "/"))
    return sorted(names, key=str.casefold)
