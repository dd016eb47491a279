"""Whether a fix can be saved to a folder. Checked before any work is done."""

import os
from pathlib import Path

import orjson

from glitchprober.engine.errors import InputError
from glitchprober.engine.runs.fixes import FixPlan
from glitchprober.engine.runs.folder import Run

NOTE = "glitchprober.json"


def is_saved(folder: Path, run: Run, plan: FixPlan) -> bool:
    try:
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
    if folder == Path(run.manifest.model):
        raise InputError(
            f"{folder} is the source model, which is never overwritten. Name a new folder."
        )
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(
            f"{folder} holds something else, which is never overwritten. Name a new folder."
        )
    parent = next(path for path in folder.parents if path.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise InputError(f"Cannot create {folder}: {parent} is not a folder that you may write to.")
