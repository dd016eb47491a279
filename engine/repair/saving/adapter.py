"""Saves new rows in a PEFT adapter, which then carries its own embedding matrices."""

from pathlib import Path

import torch

from glitchprober.engine.errors import InputError
from glitchprober.engine.model.language_model import LanguageModel
from glitchprober.engine.model.weight_files import layer_name, read_json, read_tensors
from glitchprober.engine.repair.embedding.patch import NewRows
from glitchprober.engine.repair.saving.checkpoint import write_json, write_tensors

PEFT_PREFIX = "base_model.model."
CONFIG = "adapter_config.json"


class AdapterCheckpoint:
    """Whatever the adapter did to either embedding layer is merged into the copies that it saves,
    so that a tied output layer goes on as it was."""

    def __init__(self, model: LanguageModel, folder: Path) -> None:
        self._model, self._folder = model, folder
        self._file = max(folder.glob("adapter_model.*"), key=lambda p: p.suffix == ".safetensors")
        module = model.module
        self._input_name = layer_name(model, module.get_input_embeddings())
        self._output_name = layer_name(model, module.get_output_embeddings())
        tensors = read_tensors(self._file)
        layers = tuple(f"{PEFT_PREFIX}{n}." for n in (self._input_name, self._output_name))
        self._others = {key: t for key, t in tensors.items() if not key.startswith(layers)}
        if not self._others:
            raise InputError(
                "This adapter changes only the embeddings, so with new rows nothing of it would be "
                "left. Merge it into its base model with peft, then scan and fix that."
            )

    def write_rows(self, inputs: NewRows, outputs: NewRows, folder: Path) -> None:
        """Writes the files that change into `folder`."""
        module, tensors = self._model.module, dict(self._others)
        names = [self._input_name, self._output_name]
        for name, rows in zip(names, (inputs, outputs), strict=True):
            for key, weight in module.get_submodule(name).state_dict().items():
                saved = weight.to("cpu", memory_format=torch.contiguous_format, copy=True)
                tensors[f"{PEFT_PREFIX}{name}.{key}"] = saved
            tensors[f"{PEFT_PREFIX}{name}.weight"].index_copy_(
                0, rows.ids, rows.rows.to(saved.dtype)
            )
        write_tensors(folder / self._file.name, tensors, like=self._file)

        config = read_json(self._folder / CONFIG)
        listed = [*(config.get("modules_to_save") or []), *(n.rpartition(".")[2] for n in names)]
        config["modules_to_save"] = list(dict.fromkeys(listed))
        for key, off in (("trainable_token_indices", None), ("ensure_weight_tying", False)):
            if config.get(key):
                config[key] = off
        write_json(folder / CONFIG, config)
