"""A transformers checkpoint, with any adapter on top of it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    modeling_utils,
)
from transformers.models.auto import modeling_auto
from transformers.utils.import_utils import is_kernels_available, is_triton_available
from transformers.utils.quantization_config import FineGrainedFP8Config, Mxfp4Config

from glitchprober.engine.errors import InputError
from glitchprober.engine.model.adapter import load_adapter
from glitchprober.engine.model.files import Files
from glitchprober.engine.model.source import Source

TOKENIZER_FILES = ("tokenizer.*", "vocab.*", "*.model", "tekken.json", "*.tiktoken")
READ_PLAINLY = {"backend": "pread"}


class CheckpointFiles(Files):
    def __init__(self, source: Source, trust_code: bool) -> None:
        self._name, self._trust_code, base = source.name, trust_code, source.base
        self._adapter = None if base is source else Path(source.name)
        revision = None if base.is_local else base.revision
        config = AutoConfig.from_pretrained(
            base.name, revision=revision, trust_remote_code=trust_code
        )
        require_causal(source.name, config)
        self._quantization: dict[str, Any] = getattr(config, "quantization_config", None) or {}
        self.stored_dtype = config.dtype
        self._options: dict[str, Any] = {}
        self._is_gemma_3n = config.model_type == "gemma3n"
        if self._is_gemma_3n:  # whose vision tower needs timm, even to be left idle
            config = config.text_config
            self._options = {"config": config, "key_mapping": {r"^model\.language_model": "model"}}
        self._loader: Any = AutoModelForCausalLM
        if not _has_causal_class(config):
            self._loader = AutoModelForImageTextToText
        with torch.device("meta"):
            self.skeleton = self._loader.from_config(config, trust_remote_code=trust_code)

    def packed_bytes(self, device: torch.device) -> float | None:
        if not self._quantization or self._is_dequantized(device):
            return None
        is_eight_bits = self._quantization.get("load_in_8bit") or self._method == "fp8"
        return 1 if is_eight_bits else 0.5

    def tokenizer(self, path: Path) -> PreTrainedTokenizerBase:
        has_own = self._adapter and any(self._adapter.glob("tokenizer*"))
        folder = self._adapter if self._adapter and has_own else path
        return load_tokenizer(self._name, folder, self._trust_code)

    def module(
        self, path: Path, dtype: torch.dtype, device: torch.device, options: dict[str, Any]
    ) -> PreTrainedModel:
        if self._is_dequantized(device):  # it would go by the machine's cards, not by the device
            kind = FineGrainedFP8Config if self._method == "fp8" else Mxfp4Config
            options = options | {"quantization_config": kind(dequantize=True)}
        with _without_memory_maps(device):
            module, report = self._loader.from_pretrained(
                path,
                dtype=dtype,
                output_loading_info=True,
                trust_remote_code=self._trust_code,
                local_files_only=True,
                **options | self._options,
            )
        if missing := sorted(report["missing_keys"]):
            raise InputError(
                f"{self._name} lacks weights that a causal language model needs, such as "
                f"{missing[0]}. Give a checkpoint that can generate text."
            )
        if self._is_dequantized(device):  # into bfloat16, whatever was asked for
            for weight in module.parameters():
                if weight.dtype == torch.bfloat16:
                    weight.data = weight.data.to(dtype)
        if self._is_gemma_3n:
            module.model.embed_tokens_per_layer.register_forward_pre_hook(_without_media_ids)
        if self._adapter:
            load_adapter(module, self._adapter)
        loaded: PreTrainedModel = module
        return loaded

    @property
    def _method(self) -> str | None:
        return self._quantization.get("quant_method")

    def _is_dequantized(self, device: torch.device) -> bool:
        """transformers does that without a word where it lacks a card or kernels for the format."""
        if self._method not in ("fp8", "mxfp4"):
            return False
        if device.type != "cuda":
            return True
        if self._method == "fp8":
            return torch.cuda.get_device_capability(device) < (8, 9)
        return not (is_kernels_available() and is_triton_available("3.4.0"))


@contextmanager
def _without_memory_maps(device: torch.device) -> Iterator[None]:
    """On a CPU, mapped files would stay in memory beside the weights that are made from them."""
    loading: Any = modeling_utils
    stock = loading.safe_open
    if device.type == "cpu":
        loading.safe_open = lambda *given, **options: stock(*given, **options | READ_PLAINLY)
    try:
        yield
    finally:
        loading.safe_open = stock


def _without_media_ids(layer: Any, inputs: tuple[torch.Tensor]) -> torch.Tensor:
    """As the whole Gemma 3n does for the ids that its smaller matrix lacks."""
    return inputs[0].where(inputs[0] < layer.num_embeddings, 0)


def load_tokenizer(name: str, folder: Path, trust_code: bool) -> PreTrainedTokenizerBase:
    lacking = InputError(f"{name} has no tokenizer files. Save the tokenizer there too.")
    try:
        tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
            folder,
            mistral_format=False,  # or the class would depend on what else is installed
            trust_remote_code=trust_code,
            local_files_only=True,
        )
    except Exception as error:
        if any(any(folder.glob(kind)) for kind in TOKENIZER_FILES):
            raise
        raise lacking from error
    if not tokenizer.encode("a", add_special_tokens=False):
        raise lacking
    return tokenizer


def _has_causal_class(config: PreTrainedConfig) -> bool:
    return config.model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or (
        "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    )


def require_causal(name: str, config: PreTrainedConfig) -> None:
    kind = config.model_type
    also_reads_images = kind in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    # BERT and its kin have a causal class too, but their checkpoints look both ways.
    is_encoder = kind in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(
        config, "is_decoder", False
    )
    can_generate = _has_causal_class(config) or also_reads_images
    if not can_generate or is_encoder or config.is_encoder_decoder:
        raise InputError(
            f"{name} is a {kind} model, not a causal language model. "
            "Give one that continues text, such as openai-community/gpt2."
        )
