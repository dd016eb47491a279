"""Writes new rows into a checkpoint. Only the shards that hold them are rewritten."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from glitchprober.engine.errors import InputError
from glitchprober.engine.model.language_model import LanguageModel
from glitchprober.engine.model.weight_files import WeightFiles, read_json, read_tensors
from glitchprober.engine.repair.embedding.patch import NewRows

COMPARED_ROWS = 16


class Checkpoint:
    def __init__(self, model: LanguageModel) -> None:
        self._model = model
        self._files = files = WeightFiles(model.folder, model)
        matrices = {files.input_key: model.embeddings}
        if not model.is_tied:
            matrices[files.output_key] = model.output_embeddings
        if not all(key and self._holds_plainly(key, loaded) for key, loaded in matrices.items()):
            raise InputError(
                "This checkpoint does not hold its embedding matrices as plain numbers, so new "
                "rows cannot be written into it. Leave out --save, or fix the unquantized model."
            )

    def write_rows(self, inputs: NewRows, outputs: NewRows, folder: Path) -> None:
        """Writes the files that change into `folder`. Tied matrices part if their rows differ."""
        files, is_tied = self._files, self._model.is_tied
        old_inputs = files.read(files.input_key)
        old_outputs = old_inputs if is_tied else files.read(files.output_key)
        parts = is_tied and not inputs.equals(outputs)
        changed = {}
        if len(inputs.ids):
            changed[files.input_key] = inputs.written_into(old_inputs)
        if parts or (files.output_key and len(outputs.ids)):
            changed[files.output_key or self._new_key] = outputs.written_into(old_outputs)
        shard_of = {self._new_key: files.shards[files.input_key]} | files.shards
        for shard in {shard_of[key] for key in changed}:
            tensors = read_tensors(files.folder / shard)
            tensors |= {key: matrix for key, matrix in changed.items() if shard_of[key] == shard}
            write_tensors(folder / shard, tensors, like=files.folder / shard)
        if parts:
            self._untie(old_outputs.nbytes, folder)

    def _untie(self, added_bytes: int, folder: Path) -> None:
        files = self._files
        config = read_json(files.folder / "config.json")
        for part in filter(None, (config, config.get("text_config"))):
            part["tie_word_embeddings"] = False
        write_json(folder / "config.json", config)
        if not files.output_key and files.entry.endswith(".json"):
            index = read_json(files.folder / files.entry)
            index["weight_map"][self._new_key] = files.shards[files.input_key]
            if "total_size" in index.get("metadata", {}):
                index["metadata"]["total_size"] += added_bytes
            write_json(folder / files.entry, index)

    @property
    def _new_key(self) -> str:
        """For an output matrix that the files lack. In older multimodal checkpoints, the text
        half has a prefix of its own."""
        prefix = "language_model." if self._files.input_key.startswith("language_model.") else ""
        return f"{prefix}{self._files.output_name}.weight"

    def _holds_plainly(self, key: str, loaded: Tensor) -> bool:
        stored, model = self._files.read(key), self._model
        if stored.shape != loaded.shape or not stored.is_floating_point():
            return False
        some = range(0, model.rows, model.rows // COMPARED_ROWS + 1)
        ids = [token for token in some if token not in model.non_finite_ids]
        return torch.equal(stored[ids].to(loaded), loaded[ids])


def write_tensors(path: Path, tensors: dict[str, Tensor], like: Path) -> None:
    """In the format of the file `like`, with its metadata."""
    if like.suffix != ".safetensors":
        torch.save(tensors, path)
        return
    with safe_open(like, "pt") as file:
        metadata = file.metadata()
    path.touch()
    usual_mode = path.stat().st_mode
    save_file(tensors, path, metadata)
    path.chmod(usual_mode)  # safetensors makes it private


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
