"""Finds the embedding matrices in a checkpoint's files, and rewrites the one shard that changes."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from engine.errors import InputError
from engine.model.loading import LanguageModel

SINGLE_FILES = ("model.safetensors", "pytorch_model.bin")  # in transformers' order
OUTPUT_NAMES = ("lm_head", "embed_out")  # a checkpoint may use an older name than the layer's


class Checkpoint:
    def __init__(self, model: LanguageModel) -> None:
        self._folder, self._is_tied = model.folder, model.is_tied
        names = (f"{name}{ending}" for name in SINGLE_FILES for ending in ("", ".index.json"))
        self._entry = next(name for name in names if (self._folder / name).is_file())
        if self._entry in SINGLE_FILES:
            self._shards = dict.fromkeys(read_tensors(self._folder / self._entry), self._entry)
        else:
            self._shards = read_json(self._folder / self._entry)["weight_map"]
        self._input_key = self._key_of(layer_name(model, model.module.get_input_embeddings()))
        output_name = layer_name(model, model.module.get_output_embeddings())
        self._has_output = any(self._key_of(name) for name in (output_name, *OUTPUT_NAMES))
        # In older multimodal checkpoints, the text half has a prefix of its own.
        prefix = "language_model." if self._input_key.startswith("language_model.") else ""
        self._output_key = f"{prefix}{output_name}.weight"
        if not self._input_key or not self._holds_plainly(model):
            raise InputError(
                "This checkpoint does not hold its embedding matrix as plain numbers, so new rows "
                "cannot be written into it. Leave out --save, or fix the unquantized model."
            )

    def write_input_rows(self, ids: list[int], rows: Tensor, folder: Path) -> None:
        """Writes the files that change into `folder`. A tied output layer keeps the old rows."""
        shard = self._shards[self._input_key]
        tensors = read_tensors(self._folder / shard)
        old = tensors[self._input_key]
        tensors[self._input_key] = old.index_copy(0, torch.tensor(ids), rows.to(old.dtype))
        if not self._has_output:
            tensors[self._output_key] = old
            if self._entry != shard:
                index = read_json(self._folder / self._entry)
                index["weight_map"][self._output_key] = shard
                if "total_size" in index.get("metadata", {}):
                    index["metadata"]["total_size"] += old.nbytes
                write_json(folder / self._entry, index)
        write_tensors(folder / shard, tensors, like=self._folder / shard)
        if self._is_tied:
            config = read_json(self._folder / "config.json")
            for part in filter(None, (config, config.get("text_config"))):
                part["tie_word_embeddings"] = False
            write_json(folder / "config.json", config)

    def _key_of(self, layer: str) -> str:
        """By the end of its name, since loading renames the rest. Of several, such as a draft
        head's copy, the shortest. Empty if there is none."""
        ending = f".{layer.rpartition('.')[2]}.weight"
        return min((key for key in self._shards if f".{key}".endswith(ending)), key=len, default="")

    def _holds_plainly(self, model: LanguageModel) -> bool:
        stored = read_tensors(self._folder / self._shards[self._input_key])[self._input_key]
        if stored.shape != model.embeddings.shape or not stored.is_floating_point():
            return False
        some = range(0, model.rows, model.rows // 16 + 1)
        ids = [token for token in some if token not in model.non_finite_ids]
        return torch.equal(stored[ids].to(model.embeddings), model.embeddings[ids])


def layer_name(model: LanguageModel, layer: nn.Module) -> str:
    return next(str(name) for name, module in model.module.named_modules() if module is layer)


def read_tensors(path: Path) -> dict[str, Tensor]:
    if path.suffix == ".safetensors":
        return load_file(path)
    tensors: dict[str, Tensor] = torch.load(path, map_location="cpu", weights_only=True)
    return tensors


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


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())  # a config may hold Infinity, which orjson refuses


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
