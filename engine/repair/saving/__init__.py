"""Writes a repaired model as a standard folder or GGUF file, which loads without this tool.

It edits a copy of the source's files and rebuilds nothing, so what it does not understand survives.
"""

import shutil
from fnmatch import fnmatch
from pathlib import Path
from typing import TYPE_CHECKING

import orjson
from transformers import AutoTokenizer

from glitchprober.engine.errors import InputError, JobError
from glitchprober.engine.jobs.model_cache import source_of
from glitchprober.engine.jobs.progress import Reporter
from glitchprober.engine.model.language_model import LanguageModel
from glitchprober.engine.model.tokens import decode
from glitchprober.engine.repair.embedding.patch import EmbeddingPatch
from glitchprober.engine.repair.patch import Patch
from glitchprober.engine.repair.saving.adapter import AdapterCheckpoint
from glitchprober.engine.repair.saving.checkpoint import Checkpoint
from glitchprober.engine.repair.saving.files import files_to_keep
from glitchprober.engine.repair.split.method import SplitPatch
from glitchprober.engine.runs.destination import NOTE, Saved
from glitchprober.engine.runs.fixes import Fix
from glitchprober.engine.runs.scorecards import Scorecard
from glitchprober.engine.steps import Steps

if TYPE_CHECKING:
    from glitchprober.engine.model.gguf.file import GgufFile

# Older tokenizer files, which would still produce the tokens that split took out.
OLDER_TOKENIZER_FILES = ("merges.txt", "vocab.*", "*.model", "tekken.json", "*.tiktoken")


def open_checkpoint(model: LanguageModel) -> Checkpoint | AdapterCheckpoint:
    """Refuses a model whose rows cannot be written back."""
    return AdapterCheckpoint(model, model.adapter) if model.adapter else Checkpoint(model)


def save(
    patch: Patch, fix: Fix, scorecard: Scorecard, folder: Path, trust_code: bool, reporter: Reporter
) -> Steps[None]:
    """The folder appears whole or not at all."""
    model = patch.model
    if model.gguf and isinstance(patch, EmbeddingPatch):
        return (yield from _save_gguf(model.gguf, patch, fix, folder, reporter))
    source = model.adapter or model.folder
    names = yield from files_to_keep(source_of(fix.run), source, reporter)
    if isinstance(patch, SplitPatch):
        names = [n for n in names if not any(fnmatch(n, kind) for kind in OLDER_TOKENIZER_FILES)]
    draft = folder.with_name(f".{folder.name}.{fix.name}.partial")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        if isinstance(patch, EmbeddingPatch):
            open_checkpoint(model).write_rows(patch.inputs, patch.outputs, draft)
        for done, name in enumerate(names):
            reporter.stage("save", done, len(names))
            if not (draft / name).exists():
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source / name, draft / name)
            yield
        if isinstance(patch, SplitPatch):
            _write_tokenizer(patch, draft, trust_code)
        _write_note(fix, scorecard, draft)
        draft.replace(folder)  # which fails, rather than overwrite, if the folder has content
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _save_gguf(
    source: "GgufFile", patch: EmbeddingPatch, fix: Fix, path: Path, reporter: Reporter
) -> Steps[None]:
    from glitchprober.engine.repair.saving.gguf_file import write_gguf

    draft = path.with_name(f".{path.name}.{fix.name}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield from write_gguf(source, patch.inputs, patch.outputs, draft, reporter)
        if path.exists():
            raise InputError(f"{path} has appeared meanwhile, and is never overwritten.")
        fix.run.write_record(fix.file("saved"), Saved.of(draft))
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _write_tokenizer(patch: SplitPatch, draft: Path, trust_code: bool) -> None:
    if not (draft / "tokenizer_config.json").exists() and patch.model.adapter:
        patch.model.tokenizer.save_pretrained(draft)  # it was using its base's
    patch.tokenizer.save(str(draft / "tokenizer.json"))
    texts = ["a", *decode(patch.model.tokenizer, [[token] for token in patch.ids])]
    saved = AutoTokenizer.from_pretrained(draft, trust_remote_code=trust_code)
    if saved(texts, add_special_tokens=False)["input_ids"] != patch.encode(texts):
        raise JobError(
            "This tokenizer's class rebuilds its merges as it loads, so nothing was saved."
        )


def _write_note(fix: Fix, scorecard: Scorecard, draft: Path) -> None:
    manifest = fix.run.manifest
    name = Path(manifest.model).name if Path(manifest.model).is_absolute() else manifest.model
    note = {"source": name, "revision": manifest.revision, "run": fix.run.name, "fix": fix.name}
    details = orjson.dumps(note | scorecard.model_dump(), option=orjson.OPT_INDENT_2)
    (draft / NOTE).write_bytes(details)
