"""The transformers config that computes what llama.cpp computes from a file.

transformers' own GGUF loader drops rotary scaling and whatever else it does not know. Here a
setting that is not understood is a refusal, since the verdicts would be another model's.
"""

from collections.abc import Callable
from typing import Any

from transformers import AutoConfig, PreTrainedConfig

from glitchprober.engine.errors import InputError
from glitchprober.engine.model.gguf.file import INPUTS, OUTPUTS, GgufFile

REQUIRED = object()
# Settings that say nothing beyond the tensors' shapes, or about images alone.
IDLE_KEYS = ("vocab_size", "attention.value_length", "rope.scaling.", "vision.", "mm.")
UNSUPPORTED_SCALING = ("attn_factor", "alpha", "yarn_")
GEMMA_27B_LAYERS = {"gemma2": 46, "gemma3": 62}  # whose attention has a scale of its own

Fields = dict[str, Any]


def needs_server(file: GgufFile, what: str) -> InputError:
    return InputError(
        f"{file.path} has {what}, which cannot be run here as llama.cpp runs it. "
        "Serve it with llama-server, and add --server URL."
    )


class Metadata:
    """An architecture's metadata, which remembers what has been read."""

    def __init__(self, file: GgufFile) -> None:
        self.file, self._prefix = file, f"{file.architecture}."
        keys = (key for key in file.readers[0].fields if key.startswith(self._prefix))
        self.unread = {key.removeprefix(self._prefix) for key in keys}

    def __call__(self, key: str, default: Any = REQUIRED) -> Any:
        self.unread.discard(key)
        value = self.file.get(self._prefix + key, default)
        if value is REQUIRED:
            raise InputError(f"{self.file.path} is damaged: it lacks {self._prefix}{key}.")
        if isinstance(value, list):
            raise needs_server(self.file, f"a {key} for each layer")
        return value


def read_config(file: GgufFile) -> PreTrainedConfig:
    if file.architecture not in ARCHITECTURES:
        raise needs_server(file, f"the architecture '{file.architecture}'")
    if INPUTS not in file.tensors:
        raise InputError(f"{file.path} has no weights.")
    setting = Metadata(file)
    fields = {
        "vocab_size": int(file.tensors[INPUTS].shape[1]),
        "hidden_size": setting("embedding_length"),
        "num_hidden_layers": setting("block_count"),
        "num_attention_heads": setting("attention.head_count"),
        "max_position_embeddings": setting("context_length"),
        "tie_word_embeddings": OUTPUTS not in file.tensors,
        "bos_token_id": file.get("tokenizer.ggml.bos_token_id"),
        "eos_token_id": file.get("tokenizer.ggml.eos_token_id"),
        "pad_token_id": None,
    }
    fields |= ARCHITECTURES[file.architecture](setting)
    for key in sorted(setting.unread):
        is_scaling = key.removeprefix("rope.scaling.").startswith(UNSUPPORTED_SCALING)
        if is_scaling or not key.startswith(IDLE_KEYS):
            raise needs_server(file, f"the setting {file.architecture}.{key}")
    return AutoConfig.for_model(**fields)


def _decoder(setting: Metadata) -> Fields:
    """What Llama and its descendants share."""
    heads = setting("attention.head_count")
    head_dim = setting("attention.key_length", setting("embedding_length") // heads)
    if setting("rope.dimension_count", head_dim) != head_dim:
        raise needs_server(setting.file, "a rotary embedding on part of each head")
    return {
        "model_type": setting.file.architecture,
        "head_dim": head_dim,
        "intermediate_size": setting("feed_forward_length"),
        "num_key_value_heads": setting("attention.head_count_kv", heads),
        "rms_norm_eps": setting("attention.layer_norm_rms_epsilon"),
        "rope_parameters": _rope(setting),
    }


def _rope(setting: Metadata) -> Fields:
    plain = {"rope_type": "default", "rope_theta": setting("rope.freq_base", 10000.0)}
    kind = setting("rope.scaling.type", "linear")
    factor = setting("rope.scaling.factor", 0) or setting("rope.scale_linear", 0) or 1.0
    if kind == "none" or (kind == "linear" and factor == 1):
        return plain
    scaled = plain | {"rope_type": kind, "factor": factor}
    if kind == "yarn":
        original = setting("rope.scaling.original_context_length", setting("context_length"))
        return scaled | {"original_max_position_embeddings": original}
    if kind != "linear":
        raise needs_server(setting.file, f"{kind} rotary scaling")
    return scaled


def _llama(setting: Metadata) -> Fields:
    experts, used = setting("expert_count", 0), setting("expert_used_count", 0)
    if not experts:
        return _decoder(setting)
    mixtral = {"model_type": "mixtral", "num_local_experts": experts, "num_experts_per_tok": used}
    return _decoder(setting) | mixtral


def _qwen3_moe(setting: Metadata) -> Fields:
    return _decoder(setting) | {
        "model_type": "qwen3_moe",
        "num_experts": setting("expert_count"),
        "num_experts_per_tok": setting("expert_used_count"),
        "moe_intermediate_size": setting("expert_feed_forward_length"),
        "norm_topk_prob": True,
    }


def _phi3(setting: Metadata) -> Fields:
    setting("attention.sliding_window", 0)  # which llama.cpp ignores
    return _decoder(setting)


def _gemma2(setting: Metadata) -> Fields:
    return _gemma_attention(setting) | {
        "sliding_window": setting("attention.sliding_window", 4096),
        "attn_logit_softcapping": setting("attn_logit_softcapping", 50.0),
        "final_logit_softcapping": setting("final_logit_softcapping", 30.0),
    }


def _gemma3(setting: Metadata) -> Fields:
    fields = _gemma_attention(setting)
    in_window = {"rope_type": "default", "rope_theta": setting("rope.freq_base_swa", 10000.0)}
    return fields | {
        "model_type": "gemma3_text",
        "sliding_window": setting("attention.sliding_window"),
        "final_logit_softcapping": setting("final_logit_softcapping", 0) or None,
        "rope_parameters": {
            "full_attention": fields["rope_parameters"],
            "sliding_attention": in_window,
        },
    }


def _gemma_attention(setting: Metadata) -> Fields:
    fields = _decoder(setting)
    scalar = fields["head_dim"]
    if setting("block_count") == GEMMA_27B_LAYERS[setting.file.architecture]:
        scalar = setting("embedding_length") // setting("attention.head_count")
    return fields | {"query_pre_attn_scalar": scalar}


def _gpt2(setting: Metadata) -> Fields:
    setting("attention.head_count_kv", 0)  # the same as the heads
    return {
        "model_type": "gpt2",
        "n_inner": setting("feed_forward_length"),
        "layer_norm_epsilon": setting("attention.layer_norm_epsilon"),
    }


# Each is tested against llama.cpp itself.
ARCHITECTURES: dict[str, Callable[[Metadata], Fields]] = {
    "llama": _llama,
    "qwen2": _decoder,
    "qwen3": _decoder,
    "qwen3moe": _qwen3_moe,
    "phi3": _phi3,
    "gemma": _decoder,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gpt2": _gpt2,
}
