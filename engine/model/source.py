"""Which model a name, folder or file means, pinned so that a changed one is told apart."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson
import xxhash

from glitchprober.engine.errors import InputError
from glitchprober.engine.model import hub
from glitchprober.engine.model.file_names import WEIGHT_FILES, model_files
from glitchprober.engine.model.gguf import names as gguf
from glitchprober.engine.settings import GGUF, IN_MEMORY, OLLAMA, SERVED
from glitchprober.engine.steps import Steps, finish, in_background, result_of
from glitchprober.profiles.reading import typed_path

CONFIGS = ("config.json", "adapter_config.json")
# owner/repository/file.gguf, or owner/repository:Q4_K_M as llama.cpp and Ollama write it
HUB_GGUF = re.compile(r"(?:hf\.co/)?(\w[\w.-]*/[\w.-]+)(?:/(.+\.gguf)|:([\w.-]+))", re.IGNORECASE)


@dataclass(frozen=True)
class InMemory:
    """What a caller of the Python API gives in place of a name."""

    model: Any
    tokenizer: Any


@dataclass(frozen=True)
class Source:
    name: str  # a Hugging Face name, an absolute path, or IN_MEMORY or OLLAMA and a name
    revision: str  # the commit, or a fingerprint of the files, after any GGUF or SERVED

    @property
    def base(self) -> "Source":
        """The model under a LoRA adapter, whose revision goes on with that model's revision and
        name. Any other model is its own base."""
        _, *base = self.revision.split(" ", 2)
        return Source(base[1], base[0]) if base else self

    @property
    def is_local(self) -> bool:
        return Path(self.name).is_absolute()

    @property
    def is_in_memory(self) -> bool:
        return self.name.startswith(IN_MEMORY)

    @property
    def is_gguf(self) -> bool:
        return self.revision.startswith(GGUF)

    @property
    def is_in_ollama(self) -> bool:
        return self.name.startswith(OLLAMA)

    @property
    def is_on_hub(self) -> bool:
        is_elsewhere = self.is_local or self.is_in_memory or self.is_in_ollama
        return not is_elsewhere and not self.revision.startswith(SERVED)

    @property
    def on_hub(self) -> tuple[str, str, str]:
        """The repository, the commit, and the name of any GGUF file."""
        if not self.is_gguf:
            return self.name, self.revision, ""
        owner, repository, file = self.name.split("/", 2)
        return f"{owner}/{repository}", self.revision.removeprefix(GGUF), file

    @property
    def gguf_path(self) -> Path:
        if self.is_local:
            return Path(self.name)
        if self.is_in_ollama:
            return gguf.ollama_blob(self.name.removeprefix(OLLAMA))
        repository, commit, file = self.on_hub
        return hub.cache_folder(repository) / "snapshots" / commit / file


def resolve(model: str) -> Steps[Source]:
    """The model as it is now."""
    model = model.strip()
    if not model:
        raise InputError("Name a model: a Hugging Face name, a folder or a GGUF file.")
    path = typed_path(model)
    if path.exists():
        path = local_model(path)
        return (yield from _resolve_folder(path) if path.is_dir() else _resolve_file(path))
    if source := in_ollama(model):
        return source
    match = HUB_GGUF.fullmatch(model)
    if match and not Path(model.partition("/")[0]).is_dir():
        return (yield from _resolve_hub_gguf(match[1], match[2] or match[3]))
    if gguf.has_gguf_ending(model):
        raise InputError(f"There is no file {model}.")
    if ":" in model:
        gguf.ollama_blob(model.removeprefix(OLLAMA))  # which says how to get it
    from huggingface_hub import errors, hf_hub_download  # slow, and a folder has no use for it

    # This also falls back to the cached revision when there is no network.
    request = in_background(lambda: hf_hub_download(model, "config.json"))
    try:
        return Source(model, Path((yield from result_of(request))).parent.name)
    except errors.RemoteEntryNotFoundError:
        return (yield from _resolve_hub_gguf(model, ""))
    except (OSError, ValueError, errors.EntryNotFoundError) as error:
        raise hub.hub_refusal(model, error) from error


def local_model(path: Path) -> Path:
    """A model's folder, or the first part of its GGUF file, as an absolute path."""
    if path.is_dir() and not any((path / name).is_file() for name in CONFIGS):
        names = [file.name for file in path.iterdir()] if os.access(path, os.R_OK) else []
        path /= gguf.choose_file(str(path), names, "")
    if path.is_dir():
        return path.resolve()
    # The file itself may be a link to a nameless blob, beside which its other parts are not.
    return path.absolute().parent.resolve() / gguf.parts_of(path.name)[0]


def in_ollama(model: str) -> Source | None:
    """A model of the same name in the Hugging Face cache comes first."""
    name = gguf.find_ollama_name(model.removeprefix(OLLAMA))
    if name is None or hub.cache_folder(model).is_dir():
        return None
    return Source(OLLAMA + name, GGUF + gguf.ollama_blob(name).name)


def _resolve_folder(folder: Path) -> Steps[Source]:
    try:
        names = [path.name for path in folder.iterdir() if path.is_file()]
        names = model_files(names, False, folder.joinpath)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error
    revision = yield from _fingerprint({name: folder / name for name in names})
    if not (folder / "config.json").is_file():
        base = yield from resolve(_base_name(folder))
        revision += f" {base.revision} {base.name}"
    return Source(str(folder), revision)


def _resolve_file(path: Path) -> Steps[Source]:
    parts = [path.with_name(name) for name in gguf.parts_of(path.name)]
    for part in parts:
        gguf.require_gguf(part)
    digest = yield from _fingerprint({str(number): part for number, part in enumerate(parts)})
    return Source(str(path), GGUF + digest)


def _resolve_hub_gguf(repository: str, wanted: str) -> Steps[Source]:
    file, commit = yield from result_of(in_background(lambda: hub.find_gguf(repository, wanted)))
    return Source(f"{repository}/{file}", GGUF + commit)


def present_revision(name: str) -> str | None:
    """That of the files on this machine, if there are any."""
    path = Path(name)
    if path.is_absolute():
        has_files = path.is_file() or (path.is_dir() and any(path.iterdir()))
        return finish(resolve(name)).revision if has_files else None
    if name.startswith(OLLAMA):
        source = in_ollama(name)
        return source.revision if source else None
    if match := HUB_GGUF.fullmatch(name):
        commit = hub.cached_gguf_files(match[1]).get(match[2])
        return GGUF + commit if commit else None
    reference = hub.cache_folder(name) / "refs" / "main"
    return reference.read_text().strip() if reference.is_file() else None


def has_same_files(one: Source, other: Source) -> bool:
    """A commit on the hub may have changed only the model card."""
    if one == other or not (one.is_on_hub and other.is_on_hub):
        return one == other
    digest = hub.files_digest(*one.on_hub)
    return digest is not None and digest == hub.files_digest(*other.on_hub)


def is_at_hand(source: Source) -> bool:
    """Whether it can be loaded without a download."""
    if source.base is not source and not is_at_hand(source.base):
        return False
    if source.is_in_ollama:
        return in_ollama(source.name) == source
    if source.is_local:
        return Path(source.name).exists()
    if source.is_gguf:
        return source.gguf_path.is_file()
    snapshot = hub.cache_folder(source.name) / "snapshots" / source.revision
    return any(any(snapshot.glob(kind)) for kind in WEIGHT_FILES)


def models_at_hand() -> list[str]:
    """In the Hugging Face cache, in Ollama's, and as GGUF files in the current folder."""
    files = gguf.model_names([path.name for path in Path().glob("*.gguf")])
    return [*files, *hub.cached_models(), *sorted(gguf.ollama_models())]


def _base_name(adapter: Path) -> str:
    file = adapter / "adapter_config.json"
    try:
        name = orjson.loads(file.read_bytes())["base_model_name_or_path"].strip()
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        name = ""
    if not name or (Path(name).is_dir() and not Path(name, "config.json").is_file()):
        raise InputError(f"{file} does not name a whole model in base_model_name_or_path.")
    return str(name)


def _fingerprint(files: dict[str, Path]) -> Steps[str]:
    """Reads every byte, since a repair or a fine-tune may change a single row."""
    digest = xxhash.xxh3_128()
    try:
        for name, path in files.items():
            digest.update(os.fsencode(name))
            with path.open("rb") as file:
                while piece := file.read(1 << 24):
                    digest.update(piece)
                    yield
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error
    return digest.hexdigest()
