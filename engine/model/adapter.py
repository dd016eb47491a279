"""Puts a PEFT adapter on its base model, so that the adapter's own rows are the ones judged."""

import copy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from glitchprober.engine.errors import InputError

CHUNK_ROWS = 8192


@torch.no_grad()
def load_adapter(module: PreTrainedModel, folder: Path) -> None:
    import peft  # slow, and most models have no use for it

    if peft.PeftConfig.from_pretrained(str(folder)).is_prompt_learning:
        raise InputError(f"{folder} holds a learned prompt. Give a LoRA adapter or a whole model.")
    rows = _saved_rows(module, peft.load_peft_weights(str(folder), device="cpu"))
    if rows:
        _resize(module, rows)
    peft.PeftModel.from_pretrained(module, folder, torch_device="cpu").eval()  # in place
    merge_embedding_layers(module)


@torch.no_grad()
def merge_embedding_layers(module: Any) -> None:
    """Where an adapter has wrapped these two layers, plain ones with its rows take their place."""
    inputs, outputs = module.get_input_embeddings(), module.get_output_embeddings()
    if plain_layer(inputs) is not inputs:
        module.set_input_embeddings(_merged_inputs(plain_layer(inputs), inputs))
    if plain_layer(outputs) is not outputs:
        module.set_output_embeddings(_merged_outputs(plain_layer(outputs), outputs))


def plain_layer(layer: Any) -> Any:
    """The layer within PEFT's wrappers."""
    for name in ("original_module", "base_layer"):
        if hasattr(layer, name):
            return plain_layer(getattr(layer, name))
    return layer


def embedding_scale(layer: nn.Module) -> float:
    """Gemma and others multiply a row as they look it up."""
    return float(getattr(layer, "embed_scale", 1.0))


def _saved_rows(module: PreTrainedModel, weights: dict[str, Tensor]) -> int | None:
    """The size of the vocabulary, if the adapter holds one of its matrices."""
    layers = (module.get_input_embeddings(), module.get_output_embeddings())
    names = [name for name, layer in module.named_modules() if layer in layers]
    endings = (".weight", ".base_layer.weight", ".token_adapter.base_layer.weight")
    keys = tuple(name + ending for name in names for ending in endings)
    return next((len(weight) for key, weight in weights.items() if key.endswith(keys)), None)


def _resize(module: Any, rows: int) -> None:
    """A new row that the adapter does not fill is the mean, as transformers would make it."""
    before = len(module.get_input_embeddings().weight)
    module.resize_token_embeddings(rows, mean_resizing=False)
    for layer in (module.get_input_embeddings(), module.get_output_embeddings()):
        layer.weight[before:] = layer.weight[:before].mean(0)


def _merged_inputs(plain: Any, adapted: nn.Module) -> Any:
    ids = torch.arange(len(plain.weight), device=plain.weight.device)
    rows = torch.cat([adapted(part) for part in ids.split(CHUNK_ROWS)])
    return _with_weight(plain, rows / embedding_scale(plain))


def _merged_outputs(plain: Any, adapted: nn.Module) -> Any:
    basis = torch.eye(plain.in_features, dtype=plain.weight.dtype, device=plain.weight.device)
    bias = adapted(basis[:1] * 0)
    merged = _with_weight(plain, (adapted(basis) - bias).T.contiguous())
    if plain.bias is not None:
        merged.bias = nn.Parameter(bias[0], requires_grad=False)
    return merged


def _with_weight(layer: Any, weight: Tensor) -> Any:
    """A copy, since the other layer may be tied to this one's old weight."""
    replacement = nn.Parameter(weight.to(layer.weight.dtype), requires_grad=False)
    return copy.deepcopy(layer, memo={id(layer.weight): replacement})
