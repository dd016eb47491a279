"""Writes a repaired model as a standard folder, which loads without this tool."""

import shutil
from pathlib import Path
from typing import Any

import orjson
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from engine.errors import InputError, JobError
from engine.model.loading import LanguageModel
from engine.model.source import WEIGHT_FILES, model_files
from engine.model.tokens import decode
from engine.repair.embedding_patch import EmbeddingPatch
from engine.repair.patch import Patch
from engine.repair.split import SplitPatch
from engine.runs.destination import NOTE
from engine.runs.fixes import Fix, Scorecard

# Older tokenizer files, which would still produce the tokens that split took out.
OLDER_TOKENIZER_FILES = ("merges.txt", "vocab.*", "*.model", "tekken.json", "*.tiktoken")


def require_savable(model: LanguageModel) -> None:
    if model.adapter:
        raise InputError(
            "A LoRA adapter has no embedding matrix of its own to save. Leave out --save, or merge "
            "it into its base model with peft, then scan and fix that."
        )
    if getattr(model.module.config, "quantization_config", None):
        raise InputError(
            "This checkpoint is quantized, and cannot be written back as it was. Leave out --save, "
            "or scan and fix the unquantized model and quantize the result."
        )


def save(patch: Patch, fix: Fix, scorecard: Scorecard, folder: Path, trust_code: bool) -> None:
    """The folder appears whole or not at all."""
    draft = folder.with_name(f".{folder.name}.{fix.name}.partial")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        source = patch.model.folder
        skipped = (*WEIGHT_FILES, *(OLDER_TOKENIZER_FILES if isinstance(patch, SplitPatch) else ()))
        _write_weights(patch, draft, trust_code)
        for name in model_files([path.name for path in source.iterdir()], trust_code):
            if name != "config.json" and not any(map(Path(name).match, skipped)):
                shutil.copyfile(source / name, draft / name)
        if isinstance(patch, SplitPatch):
            _write_tokenizer(patch, draft, trust_code)
        _write_note(fix, scorecard, draft)
        draft.replace(folder)  # which fails, rather than overwrite, if the folder has content
    finally:
        shutil.rmtree(draft, ignore_errors=True)


@torch.no_grad()
def _write_weights(patch: Patch, draft: Path, trust_code: bool) -> None:
    """From the checkpoint again: the engine's copy may be in another dtype."""
    module: Any = AutoModelForCausalLM.from_pretrained(
        patch.model.folder, dtype="auto", local_files_only=True, trust_remote_code=trust_code
    )
    if isinstance(patch, EmbeddingPatch) and patch.ids:
        layer = module.get_input_embeddings()
        # A new matrix, so that a tied output layer keeps the old one.
        layer.weight = torch.nn.Parameter(layer.weight.clone(), requires_grad=False)
        layer.weight[patch.ids] = patch.rows.to(layer.weight.dtype)
        for config in (module.config, module.config.get_text_config()):
            config.tie_word_embeddings = False
    # The source's own file is copied instead, since saving one rejects settings that load well.
    module.generation_config = GenerationConfig()
    module.save_pretrained(draft)
    (draft / "generation_config.json").unlink(missing_ok=True)


def _write_tokenizer(patch: SplitPatch, draft: Path, trust_code: bool) -> None:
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
    change = {
        "embedding": "have new rows in the input embedding matrix, which is not tied to the output "
        "layer. All other weights are the source's",
        "split": "are no longer produced by the tokenizer. The weights are the source's",
    }[scorecard.method]
    (draft / "README.md").write_text(
        f"# Repaired model\n\nGlitchProber made this model from `{name}`, whose licence applies. "
        f"{len(scorecard.patched):,} tokens {change}. `{NOTE}` lists them, with the scorecard.\n",
        encoding="utf-8",
    )
