"""Hugging Face and its cache on this machine. Its client is slow to import, so that waits."""

import hashlib
from functools import partial
from pathlib import Path

import orjson

from glitchprober.engine.errors import InputError, first_line
from glitchprober.engine.model.file_names import WEIGHT_FILES, model_files
from glitchprober.engine.model.gguf.names import choose_file, model_names, parts_of

TIMEOUT_SECONDS = 10


def cache_folder(repository: str) -> Path:
    return _cache() / "--".join(["models", *repository.split("/")])


def _cache() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)


def find_gguf(repository: str, wanted: str) -> tuple[str, str]:
    """A file's name and its commit. Without a network, the newest one in the cache."""
    from huggingface_hub import errors, model_info

    try:
        info = model_info(repository, timeout=TIMEOUT_SECONDS)
    except Exception as error:  # the hub's errors and its HTTP client's share no other class
        cached = cached_gguf_files(repository)
        if not cached or isinstance(error, errors.HFValidationError):
            raise hub_refusal(repository, error) from error
        name = choose_file(repository, list(cached), wanted)
        return name, cached[name]
    names = [file.rfilename for file in info.siblings or []]
    return choose_file(repository, names, wanted), str(info.sha)


def cached_gguf_files(repository: str) -> dict[str, str]:
    """Each one's newest commit."""
    snapshots = cache_folder(repository) / "snapshots"
    paths = sorted(snapshots.glob("*/**/*.gguf"), key=lambda path: path.lstat().st_mtime)
    places = (path.relative_to(snapshots).parts for path in paths)
    return {"/".join(name): commit for commit, *name in places}


def files_digest(repository: str, commit: str, gguf: str) -> str | None:
    """Of the model's own files, so a new model card changes nothing. None if it cannot be had."""
    from huggingface_hub import cached_assets_path, hf_hub_download, model_info

    key = hashlib.sha256(f"{repository} {commit} {gguf}".encode()).hexdigest()
    try:
        kept = cached_assets_path("glitchprober", "digests") / key
        if kept.is_file() and (digest := kept.read_text()):
            return digest
        info = model_info(repository, revision=commit, timeout=TIMEOUT_SECONDS, files_metadata=True)
        blobs = {file.rfilename: file.blob_id for file in info.siblings or []}
        fetch = partial(hf_hub_download, repository, revision=commit)
        names = parts_of(gguf) if gguf else model_files(list(blobs), True, fetch)
        if not all(blobs[name] for name in names):
            return None
        digest = hashlib.sha256(orjson.dumps([(name, blobs[name]) for name in names])).hexdigest()
        kept.write_text(digest)
    except Exception:
        return None
    return digest


def hub_refusal(model: str, error: BaseException) -> InputError:
    """Why Hugging Face did not hand over `model`, and the way out."""
    from huggingface_hub import errors

    while not isinstance(error, errors.HfHubHTTPError) and error.__cause__:
        error = error.__cause__
    if isinstance(error, errors.GatedRepoError):
        return InputError(
            f"{model} is gated. Accept its terms at https://huggingface.co/{model}, "
            "then sign in with `hf auth login` or set HF_TOKEN."
        )
    if isinstance(error, errors.HFValidationError):
        return InputError(f"'{model}' is neither a folder nor a Hugging Face name (owner/model).")
    if isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403, 404):
        return InputError(
            f"There is no folder '{model}', and Hugging Face has no such model that you may read. "
            "Check the spelling; for a private model, sign in with `hf auth login`."
        )
    if isinstance(error, errors.HfHubHTTPError) and error.response.status_code == 429:
        return InputError(
            f"Hugging Face is limiting this machine's requests (429), so {model} was not fetched. "
            "Try again in some minutes, or sign in with `hf auth login` for a higher limit."
        )
    return InputError(
        f"{model} is not in the local cache, and fetching it failed ({first_line(error)}). "
        "Check the network, or give a model folder."
    )


def cached_models() -> list[str]:
    """Names of the causal language models in the Hugging Face cache, and of GGUF files."""
    names = set()
    for config in _cache().glob("models--*/snapshots/*/config.json"):
        try:
            classes = str(orjson.loads(config.read_bytes()).get("architectures"))
        except (OSError, orjson.JSONDecodeError):
            continue  # another program's broken download
        has_weights = any(any(config.parent.glob(kind)) for kind in WEIGHT_FILES)
        if has_weights and ("ForCausalLM" in classes or "LMHeadModel" in classes):
            names.add(_repository(config.parents[2]))
    for repository in map(_repository, _cache().glob("models--*")):
        files = model_names(list(cached_gguf_files(repository)))
        names.update(f"{repository}/{name}" for name in files)
    return sorted(names, key=str.casefold)


def _repository(folder: Path) -> str:
    return folder.name.removeprefix("models--").replace("--", "/")
