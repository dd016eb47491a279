"""Finds a model's two embedding matrices in a checkpoint's files."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from glitchprober.engine.errors import InputError
from glitchprober.engine.model.language_model import LanguageModel

SINGLE_FILES = ("model.safetensors", "pytorch_model.bin")  # in transformers' order
OUTPUT_NAMES = ("lm_head", "embed_out")  # a checkpoint may use an older name than the layer's


class WeightFiles:
    def __init__(self, folder: Path, model: LanguageModel) -> None:
        """The layers are named as in `model`. A key is empty if the files lack that matrix."""
        self.folder = folder
        names = [f"{name}{ending}" for name in SINGLE_FILES for ending in ("", ".index.json")]
        self.entry = next((name for name in names if (folder / name).is_file()), "")
        if not self.entry:
            raise InputError(f"{folder} has no weights.")
        if self.entry in SINGLE_FILES:
            self.shards = dict.fromkeys(read_tensors(folder / self.entry), self.entry)
        else:
            self.shards = read_json(folder / self.entry)["weight_map"]
        self.output_name = layer_name(model, model.module.get_output_embeddings())
        self.input_key = self._key_of(layer_name(model, model.module.get_input_embeddings()))
        output_keys = map(self._key_of, (self.output_name, *OUTPUT_NAMES))
        self.output_key = next(filter(None, output_keys), "")

    def read(self, key: str) -> Tensor:
        return read_tensors(self.folder / self.shards[key])[key]

    def _key_of(self, layer: str) -> str:
        """By the end of its name, since loading renames the rest. Of several, such as a draft
        head's copy, the shortest."""
        ending = f".{layer.rpartition('.')[2]}.weight"
        return min((key for key in self.shards if f".{key}".endswith(ending)), key=len, default="")


def layer_name(model: LanguageModel, layer: nn.Module) -> str:
    return next(str(name) for name, module in model.module.named_modules() if module is layer)


def read_tensors(path: Path) -> dict[str, Tensor]:
    if path.suffix == ".safetensors":
        return load_file(path)
    tensors: dict[str, Tensor] = torch.load(path, map_location="cpu", weights_only=True)
    return tensors


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())  # a config may hold Infinity, which orjson refuses
