"""Runs a model that the caller has in memory, and gives it back as it was."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, cast, get_args

import numpy as np
import orjson
import torch
import xxhash
from accelerate.utils import extract_model_from_parallel
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from glitchprober.engine.errors import InputError
from glitchprober.engine.model.adapter import merge_embedding_layers
from glitchprober.engine.model.checkpoint_files import require_causal
from glitchprober.engine.model.forward import Forward
from glitchprober.engine.model.kernels.onednn import forget_rounded_copies
from glitchprober.engine.model.language_model import LanguageModel
from glitchprober.engine.model.loading import non_finite_rows, replace_non_finite_rows
from glitchprober.engine.model.source import InMemory, Source
from glitchprober.engine.settings import IN_MEMORY, DtypeName
from glitchprober.engine.steps import Steps

FINGERPRINT_TEXT = "The quick brown fox jumps."


def transformers_model(given: InMemory) -> Any:
    """What lies within the wrappers of PEFT, torch.compile and data parallelism."""
    module: Any = given.model
    if isinstance(module, nn.Module):
        module = extract_model_from_parallel(module, keep_torch_compile=False)
    if hasattr(module, "get_base_model"):
        if module.active_peft_config.is_prompt_learning:
            raise InputError("This model has a learned prompt. Give a LoRA model or a whole one.")
        module = module.get_base_model()
    if not isinstance(module, PreTrainedModel) or module.get_output_embeddings() is None:
        raise InputError(
            f"A {type(module).__name__} is not a causal language model. "
            "Give one from AutoModelForCausalLM, or its name or folder."
        )
    require_causal(type(module).__name__, module.config)
    if not isinstance(given.tokenizer, PreTrainedTokenizerBase):
        raise InputError(
            f"A {type(given.tokenizer).__name__} is not a tokenizer. Give one from AutoTokenizer."
        )
    for weight in module.parameters():
        is_sharded = hasattr(weight, "ds_id") or hasattr(weight, "device_mesh")
        if is_sharded or weight.is_meta or not weight.numel():
            raise InputError(
                "This model's weights are sharded or offloaded. Save it, and give its folder."
            )
    return module


@contextmanager
def borrowed(given: InMemory, stock_kernels: bool) -> Iterator[LanguageModel]:
    module = transformers_model(given)
    dtype = str(module.dtype).removeprefix("torch.")
    if dtype not in get_args(DtypeName):
        raise InputError(f"This model is in {dtype}. Convert it to float32, bfloat16 or float16.")
    with ExitStack() as undo, torch.no_grad():
        _keep_random_state(module, undo)
        _freeze(module, undo)
        _use_eager_attention(module, undo)
        _leave_autocast(module, undo)
        _use_plain_embedding_layers(module, undo)
        non_finite_ids = replace_non_finite_rows(module)
        forward = Forward(module, stock_kernels)
        undo.callback(forward.kernels.turn_off)
        undo.callback(forward.forget_heads)
        undo.callback(forget_rounded_copies, module)
        giving_back = undo.pop_all()
    with giving_back:
        yield LanguageModel(
            module=module,
            tokenizer=given.tokenizer,
            dtype=cast(DtypeName, dtype),
            stored_dtype=module.dtype,
            folder=Path(),
            adapter=None,
            forward=forward,
            non_finite_ids=non_finite_ids,
        )


def _keep_random_state(module: nn.Module, undo: ExitStack) -> None:
    undo.callback(random.setstate, random.getstate())
    undo.callback(np.random.set_state, np.random.get_state())
    cards = {weight.device.index for weight in module.parameters() if weight.is_cuda}
    undo.enter_context(torch.random.fork_rng(devices=cards, device_type="cuda"))


def _freeze(module: nn.Module, undo: ExitStack) -> None:
    for layer in module.modules():
        undo.callback(setattr, layer, "training", layer.training)
        layer.training = False
        # Some rotary embeddings replace their buffers as the length changes.
        undo.callback(layer._buffers.update, dict(layer._buffers))
    for weight in module.parameters():
        undo.callback(weight.requires_grad_, weight.requires_grad)
        weight.requires_grad_(False)


def _use_eager_attention(module: Any, undo: ExitStack) -> None:
    """It is the one that applies soft caps and returns its patterns."""
    for part in module.modules():
        if isinstance(part, PreTrainedModel):
            undo.callback(vars(part.config).update, dict(vars(part.config)))
    module.config._attn_implementation = "eager"


def _leave_autocast(module: Any, undo: ExitStack) -> None:
    """For mixed precision, accelerate wraps the model's forward and keeps the original."""
    if "_original_forward" in vars(module):
        undo.callback(setattr, module, "forward", module.forward)
        module.forward = module._original_forward


def _use_plain_embedding_layers(module: Any, undo: ExitStack) -> None:
    """With the rows that any adapter makes, and on copies if a row has to be replaced."""
    undo.callback(module.set_input_embeddings, module.get_input_embeddings())
    undo.callback(module.set_output_embeddings, module.get_output_embeddings())
    merge_embedding_layers(module)
    for layer in (module.get_input_embeddings(), module.get_output_embeddings()):
        if non_finite_rows(layer.weight).any():
            undo.callback(setattr, layer.weight, "data", layer.weight.data)
            layer.weight.data = layer.weight.data.clone()


def identify(model: LanguageModel) -> Steps[Source]:
    """Reads every weight, since a fine-tune may change a single row."""
    module, digest = model.module, xxhash.xxh3_128()
    for weight in module.parameters():
        digest.update(_bytes_of(weight))
        yield
    # Weights do not show which adapter is active, or what the caller's hooks do.
    ids = torch.tensor([model.tokenizer.encode(FINGERPRINT_TEXT)], device=model.device)
    with torch.no_grad(), model.forward.kernels.turned_off():
        digest.update(_bytes_of(module(input_ids=ids % model.rows, use_cache=False).logits))
    markers = model.markers
    text = [model.tokenizer.get_vocab(), model.tokenizer.chat_template, markers.stop_ids]
    digest.update(orjson.dumps([*text, model.non_finite_ids], option=orjson.OPT_SORT_KEYS))
    digest.update(repr(sorted(markers.roles.items())).encode())
    label = Path(str(module.name_or_path)).name or module.config.model_type
    return Source(IN_MEMORY + label, digest.hexdigest())


def _bytes_of(tensor: Tensor) -> Any:
    return tensor.data.reshape(-1).view(torch.uint8).cpu().numpy()
