"""Builds a transformers model from a file's tensors, undoing what llama.cpp's converter did."""

import re
from typing import Any

import torch
from gguf import MODEL_ARCH_NAMES, get_tensor_name_map
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

from glitchprober.engine.errors import InputError
from glitchprober.engine.model.gguf.config import needs_server
from glitchprober.engine.model.gguf.file import INPUTS, OUTPUTS, GgufFile
from glitchprober.engine.model.gguf.tokenizer import stop_ids

ROPE_DIVISORS = "rope_freqs.weight"  # of each frequency: Llama 3.1's scaling
VISION = ("v.", "mm.")
EXPERTS = {"gate_up_proj": ["gate", "up"], "down_proj": ["down"]}


def tensor_names(file: GgufFile, skeleton: PreTrainedModel) -> dict[str, list[str]]:
    """For each of the model's weights, the tensors that it is joined from."""
    [architecture] = [key for key, name in MODEL_ARCH_NAMES.items() if name == file.architecture]
    known = get_tensor_name_map(architecture, skeleton.config.num_hidden_layers)
    names = {}
    for key, _ in skeleton.named_parameters():
        if match := re.search(r"\.([0-9]+)\.mlp\.experts\.(\w+)$", key):
            names[key] = [f"blk.{match[1]}.ffn_{part}_exps.weight" for part in EXPERTS[match[2]]]
        else:
            names[key] = [known.get_name(key, (".weight", ".bias")) or key]
    wanted = {name for parts in names.values() for name in parts}
    unused = file.tensors.keys() - wanted
    if file.architecture == "llama":
        unused.discard(ROPE_DIVISORS)
    if extra := sorted(name for name in unused if not name.startswith(VISION)):
        raise needs_server(file, f"the tensor {extra[0]}")
    if file.architecture in ("gemma", "gemma2") and OUTPUTS in file.tensors:
        raise InputError(f"{file.path} has an output matrix, which llama.cpp refuses in a Gemma.")
    if missing := sorted(wanted - file.tensors.keys()):
        raise InputError(f"{file.path} is damaged: it lacks the tensor {missing[0]}.")
    return names


def load_module(
    file: GgufFile, skeleton: PreTrainedModel, dtype: torch.dtype, **options: Any
) -> PreTrainedModel:
    config, weights = skeleton.config, {}
    for key, parts in tensor_names(file, skeleton).items():
        read = [_as_in_transformers(file, name, getattr(config, "head_dim", 0)) for name in parts]
        weights[key] = (read[0] if len(read) == 1 else torch.cat(read, 1)).to(dtype)
    module: Any = type(skeleton).from_pretrained(
        None, config=config, state_dict=weights, dtype=dtype, **options
    )
    if ROPE_DIVISORS in file.tensors:
        rotary = module.model.rotary_emb
        rotary.inv_freq = rotary.inv_freq / file.read(ROPE_DIVISORS).to(rotary.inv_freq)
    module.generation_config = GenerationConfig(eos_token_id=stop_ids(file))
    loaded: PreTrainedModel = module
    return loaded


def read_matrices(file: GgufFile) -> tuple[Tensor, Tensor]:
    inputs = file.read(INPUTS)
    return inputs, file.read(OUTPUTS) if OUTPUTS in file.tensors else inputs


def _as_in_transformers(file: GgufFile, name: str, head_dim: int) -> Tensor:
    weight, architecture = file.read(name), file.architecture
    if architecture == "llama" and re.search(r"\.attn_[qk]\.", name):
        # llama.cpp rotates neighbouring pairs, and transformers a head's two halves.
        return weight.view(-1, head_dim // 2, 2, weight.shape[1]).transpose(1, 2).flatten(0, 2)
    if architecture.startswith("gemma") and name.endswith("norm.weight"):
        return weight - 1
    if architecture == "gpt2" and name.startswith("blk.") and weight.ndim == 2:
        return weight.T.contiguous()
    return weight
