"""Whether a fix can be saved to a folder or a GGUF file. Checked before any work is done."""

import os
import re
from pathlib import Path

import orjson
from pydantic import BaseModel

from glitchprober.engine.errors import InputError
from glitchprober.engine.runs.fixes import Fix, FixPlan
from glitchprober.engine.runs.folder import Run
from glitchprober.engine.settings import GGUF

NOTE = "glitchprober.json"


class Saved(BaseModel, frozen=True):
    """A GGUF file that a fix wrote. It holds no note, since its metadata stays as it was."""

    size: int
    modified: int

    @classmethod
    def of(cls, path: Path) -> "Saved":
        return cls(size=path.stat().st_size, modified=path.stat().st_mtime_ns)


def is_saved(folder: Path, run: Run, plan: FixPlan) -> bool:
    try:
        if folder.is_file():
            return run.read_record(Fix(run, plan.name).file("saved"), Saved) == Saved.of(folder)
        note = orjson.loads((folder / NOTE).read_bytes())
        return (note["revision"], note["run"], note["fix"]) == (
            run.manifest.revision,
            run.name,
            plan.name,
        )
    except (OSError, ValueError, KeyError, TypeError):
        return False


def check_destination(folder: Path, run: Run, plan: FixPlan) -> None:
    if plan.settings.method not in ("embedding", "split"):
        raise InputError(
            f"{plan.settings.method} works through hooks, which a model folder cannot hold. "
            "Leave out --save, or use --method embedding or split."
        )
    is_gguf = run.manifest.revision.startswith(GGUF)
    if is_gguf != (folder.suffix.lower() == ".gguf"):
        if is_gguf:
            raise InputError("A GGUF file is saved as another. End the name with .gguf.")
        raise InputError("Only a GGUF file is saved as one. Name a folder, and convert it after.")
    if is_gguf and plan.settings.method != "embedding":
        raise InputError("A GGUF file's tokenizer is not rewritten. Use --method embedding.")
    if is_gguf and re.search("-[0-9]{5}-of-[0-9]{5}$", folder.stem):
        raise InputError("The repaired model is one file. Do not name it as a part of several.")
    advice = f"which is never overwritten. Name a new {'file' if is_gguf else 'folder'}."
    if folder == Path(run.manifest.model):
        raise InputError(f"{folder} is the source model, {advice}")
    if folder.exists() and (is_gguf or not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} holds something else, {advice}")
    parent = next(path for path in folder.parents if path.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise InputError(f"Cannot create {folder}: {parent} is not a folder that you may write to.")
