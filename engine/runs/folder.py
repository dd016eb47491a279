"""A run's files. One job writes, under a lock that dies with it; anyone may read."""

import os
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import numpy as np
import orjson
from filelock import FileLock, Timeout
from numpy.typing import NDArray
from pydantic import BaseModel, ValidationError

from glitchprober.engine.errors import InputError, JobError
from glitchprober.engine.jobs.progress import Progress
from glitchprober.engine.records.vocabulary import Vocabulary
from glitchprober.engine.runs.manifest import FORMAT_VERSION, KIND, Manifest

Arrays = dict[str, NDArray[Any]]
Record = TypeVar("Record", bound=BaseModel)


class Run:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.name = path.name
        self.log = path / "log.txt"
        self.tokenizer_folder = path / "tokenizer"
        self.figures = path / "figures"
        self.stop_request = path / "stop"
        self.pending_fix = path / "pending-fix.json"

    def exists(self) -> bool:
        """A folder becomes a run when its manifest is written."""
        try:
            with (self.path / "manifest.json").open("rb") as file:
                return KIND.encode() in file.read(256) or self._file("vocabulary").exists()
        except (OSError, ValueError):
            return False

    @cached_property
    def manifest(self) -> Manifest:
        try:
            fields = orjson.loads((self.path / "manifest.json").read_bytes())
            if fields["format_version"] > FORMAT_VERSION:
                raise InputError(
                    f"Run {self.name} was made by a newer glitchprober. Upgrade to open it."
                )
            return Manifest.model_validate(fields)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise self._damaged("manifest.json") from error

    def create(self, manifest: Manifest, vocabulary: Vocabulary) -> None:
        for leftover in list(self.path.rglob("*.npz")):  # of a deletion that broke off
            leftover.unlink()
        self.write(
            "vocabulary",
            texts=pack(vocabulary.texts),
            reasons=pack(list(vocabulary.reasons.items())),
            unreachable=vocabulary.unreachable,
            indicator=vocabulary.indicator,
            looks_untrained=vocabulary.looks_untrained,
            output_looks_untrained=vocabulary.output_looks_untrained,
            roles=pack(list(vocabulary.roles.items())),
            beyond_matrix=pack(vocabulary.beyond_matrix),
        )
        self.write_record("manifest", manifest)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        if (stored := self.read("vocabulary")) is None:
            raise self._damaged("vocabulary.npz")
        if "roles" not in stored:  # format 1
            stored["roles"] = pack([[t, ["template"]] for t in unpack(stored["template_ids"])])
            stored["output_looks_untrained"] = np.zeros_like(stored["looks_untrained"])
        return Vocabulary(
            texts=unpack(stored["texts"]),
            reasons=dict(unpack(stored["reasons"])),
            unreachable=stored["unreachable"],
            indicator=stored["indicator"],
            looks_untrained=stored["looks_untrained"],
            output_looks_untrained=stored["output_looks_untrained"],
            roles=dict(unpack(stored["roles"])),
            beyond_matrix=unpack(stored["beyond_matrix"]),
        )

    def write(self, name: str, /, **arrays: Any) -> None:
        self._file(name).parent.mkdir(parents=True, exist_ok=True)
        with replacing(self._file(name)) as file:
            np.savez(file, allow_pickle=False, **arrays)

    def read(self, name: str, *keys: str) -> Arrays | None:
        """The named arrays, or all. None if the file is missing or fails its checksum."""
        try:
            with self._file(name).open("rb") as file, np.load(file) as stored:
                return {key: stored[key] for key in keys or stored.files}
        except (FileNotFoundError, zipfile.BadZipFile, EOFError, ValueError, KeyError):
            return None

    def require(self, name: str, *keys: str) -> Arrays:
        """A file that this job has just written or checked."""
        if (stored := self.read(name, *keys)) is None:
            raise JobError(f"{self._file(name)} cannot be read back. Resume to compute it again.")
        return stored

    def blocks_with(self, kind: str) -> set[int]:
        """The blocks that have a chunk of this kind, whether or not it is sound."""
        files = (self.path / "chunks").glob(f"{kind}-*.npz")
        return {int(n) for file in files if (n := file.stem.removeprefix(f"{kind}-")).isdecimal()}

    def remove(self, name: str) -> None:
        self._file(name).unlink(missing_ok=True)

    def remove_drafts(self) -> None:
        """The half-written chunks of a job that was killed."""
        for draft in self.path.glob("chunks/.*.tmp"):
            draft.unlink(missing_ok=True)

    def write_record(self, name: str, record: BaseModel, durable: bool = True) -> None:
        path = self.path / f"{name}.json"
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path, durable) as file:
            file.write(orjson.dumps(record.model_dump(), option=orjson.OPT_NON_STR_KEYS))

    def read_record(self, name: str, kind: type[Record]) -> Record | None:
        try:
            return kind.model_validate_json((self.path / f"{name}.json").read_bytes())
        except (OSError, ValidationError):
            return None

    def write_progress(self, progress: Progress) -> None:
        self.write_record("progress", progress, durable=progress.state != "running")

    def read_progress(self) -> Progress | None:
        """As the last job left it. A job that was killed still says "running"."""
        return self.read_record("progress", Progress)

    def try_lock(self, patience: float = 0.5) -> FileLock | None:
        """The writer's lock, or None if a job holds it. Readers hold it only for an instant."""
        lock = FileLock(self.path / "lock", thread_local=False)
        try:
            lock.acquire(timeout=patience, poll_interval=0.01)
        except Timeout:
            return None
        return lock

    def is_locked(self) -> bool:
        if not (self.path / "lock").exists() or not os.access(self.path, os.W_OK):
            return False
        if lock := self.try_lock(patience=0.03):
            lock.release()
        return lock is None

    def _file(self, name: str) -> Path:
        return self.path / f"{name}.npz"

    def _damaged(self, file: str) -> InputError:
        return InputError(
            f"{self.path / file} is damaged. Scan again with --fresh, or delete the run."
        )


def chunk(kind: str, block: int) -> str:
    """The name of a block's labels, features, raw features or scores."""
    return f"chunks/{kind}-{block:05d}"


def pack(value: list[Any] | Mapping[str, Any]) -> NDArray[np.uint8]:
    """JSON as an array, since numpy's own strings drop trailing NULs."""
    return np.frombuffer(orjson.dumps(value), dtype=np.uint8)


def unpack(array: NDArray[np.uint8]) -> Any:
    return orjson.loads(array.tobytes())


@contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[BinaryIO]:
    """Writes a file whole or not at all."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")  # `try` writes without the lock
    try:
        with draft.open("wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
