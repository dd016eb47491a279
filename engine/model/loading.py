"""Loads a causal language model, after saying what it needs and checking that it fits."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.models.auto import modeling_auto

from glitchprober.engine.errors import InputError, first_line
from glitchprober.engine.jobs.progress import Reporter, gigabytes
from glitchprober.engine.model import hardware
from glitchprober.engine.model.adapter import embedding_scale, load_adapter
from glitchprober.engine.model.download import download
from glitchprober.engine.model.forward import Forward, context_length
from glitchprober.engine.model.kernels.onednn import store_input_major
from glitchprober.engine.model.markers import Markers, read_markers
from glitchprober.engine.model.source import Source
from glitchprober.engine.settings import DtypeName, Settings, parse_size
from glitchprober.engine.steps import Steps

# Room for the smallest useful batch, as a share of the weights and on top of them.
WORKING_SHARE, WORKING_BYTES = 0.05, 750_000_000
# llama.cpp and vLLM ignore or refuse a separate output matrix in these.
ALWAYS_TIED = ("gemma", "gemma2")


@dataclass(frozen=True)
class LanguageModel:
    module: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    dtype: DtypeName
    stored_dtype: torch.dtype  # of the checkpoint
    folder: Path
    adapter: Path | None  # a LoRA adapter on top of the model in `folder`
    forward: Forward
    non_finite_ids: list[int] = field(default_factory=list)  # their rows now hold the mean
    prepared: dict[str, Any] = field(default_factory=dict)  # by jobs, to last as long as the model

    @cached_property
    def markers(self) -> Markers:
        return read_markers(self.tokenizer, self.module.generation_config)

    @cached_property
    def device(self) -> torch.device:
        """Where ids go in and logits come out."""
        return next(self.module.get_input_embeddings().parameters()).device

    @cached_property
    def devices(self) -> list[torch.device]:
        return list(dict.fromkeys(weight.device for weight in self.module.parameters()))

    @property
    def embeddings(self) -> torch.Tensor:
        """[rows, width]"""
        layer: Any = self.module.get_input_embeddings()
        matrix: torch.Tensor = layer.weight
        return matrix

    @cached_property
    def embedding_scale(self) -> float:
        return embedding_scale(self.module.get_input_embeddings())

    @property
    def output_embeddings(self) -> torch.Tensor:
        """[rows, width]"""
        matrix: torch.Tensor = self.module.get_output_embeddings().weight
        return matrix

    @property
    def is_tied(self) -> bool:
        return self.embeddings is self.output_embeddings

    @property
    def must_stay_tied(self) -> bool:
        return self.is_tied and self.config.model_type in ALWAYS_TIED

    @property
    def context_length(self) -> int:
        return context_length(self.module)

    @property
    def rows(self) -> int:
        return len(self.embeddings)

    def free_memory(self) -> int:
        """For tensors that lie beside each layer, and so spread as the layers do."""
        return len(self.devices) * min(map(hardware.free_memory, self.devices))

    @property
    def config(self) -> PreTrainedConfig:
        return self.module.config.get_text_config()


def fetch_model(
    source: Source, settings: Settings, reporter: Reporter
) -> Steps[Callable[[], LanguageModel]]:
    """Checks and downloads the model. What it returns loads the weights, in one long step."""
    devices = hardware.choose_devices(settings.device)
    hardware.set_limits(devices, parse_size(settings.max_memory) if settings.max_memory else None)
    trust, base = settings.trust_remote_code, source.base
    with explained(source):
        revision = None if base.is_folder else base.revision
        config = AutoConfig.from_pretrained(base.name, revision=revision, trust_remote_code=trust)
        require_causal(source.name, config)
        stored_dtype: Any = config.dtype
        with torch.device("meta"):
            skeleton = AutoModelForCausalLM.from_config(config, trust_remote_code=trust)
    parameters = skeleton.num_parameters()
    dtype = settings.dtype
    if dtype == "auto":
        dtype = hardware.choose_dtype(devices[0], parameters, stored_dtype)
    devices = _find_room(source, config, parameters, dtype, devices, reporter)
    yield

    folder = yield from download(base, trust, reporter)
    reporter.stage("load")
    yield
    return partial(_load, source, folder, settings, devices, dtype, stored_dtype or torch.float32)


def _load(
    source: Source,
    folder: Path,
    settings: Settings,
    devices: list[torch.device],
    dtype: DtypeName,
    stored_dtype: torch.dtype,
) -> LanguageModel:
    adapter = None if source.base is source else Path(source.name)
    with explained(source):
        local: dict[str, Any] = {
            "trust_remote_code": settings.trust_remote_code,
            "local_files_only": True,
        }
        tokenizer = AutoTokenizer.from_pretrained(
            adapter if adapter and any(adapter.glob("tokenizer*")) else folder,
            mistral_format=False,  # or the class would depend on what else is installed
            **local,
        )
        if not tokenizer.encode("a", add_special_tokens=False):
            raise InputError(f"{source.name} has no tokenizer files. Save the tokenizer there too.")
        # Eager attention is the one that applies soft caps and returns its patterns.
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            folder,
            dtype=getattr(torch, dtype),
            attn_implementation="eager",
            output_loading_info=True,
            **_placement(devices),
            **local,
        )
        if adapter:
            load_adapter(loaded[0], adapter)
    module, report = loaded
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"{source.name} lacks weights that a causal language model needs, such as "
            f"{missing[0]}. Give a checkpoint that can generate text."
        )
    if any(weight.is_meta for weight in module.parameters()):
        raise InputError(f"{source.name} does not fit on these cards. Free some of their memory.")
    module.eval().requires_grad_(False)
    non_finite_ids = replace_non_finite_rows(module)
    store_input_major(module)
    forward = Forward(module, settings.stock_kernels)
    gc.freeze()  # each sweep over the libraries' million objects would stall all threads for 0.5 s
    return LanguageModel(
        module, tokenizer, dtype, stored_dtype, folder, adapter, forward, non_finite_ids
    )


def replace_non_finite_rows(module: Any) -> list[int]:
    """With the mean row, in memory only: one such output row would spoil every probability."""
    found: set[int] = set()
    for layer in (module.get_input_embeddings(), module.get_output_embeddings()):
        matrix = layer.weight
        flags = non_finite_rows(matrix)
        if flags.any():
            matrix[flags] = 0
            matrix[flags] = matrix.mean(0)
            found.update(flags.nonzero()[:, 0].tolist())
    return sorted(found)


def non_finite_rows(matrix: torch.Tensor) -> torch.Tensor:
    return ~(matrix.amin(1).isfinite() & matrix.amax(1).isfinite())


def _placement(devices: list[torch.device]) -> dict[str, Any]:
    if len(devices) == 1:
        return {"device_map": {"": devices[0]}}
    room = {device.index: hardware.free_memory(device) - WORKING_BYTES for device in devices}
    return {"device_map": "balanced", "max_memory": room}


def require_causal(name: str, config: PreTrainedConfig) -> None:
    kind = config.model_type
    has_causal_class = kind in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or (
        "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    )
    # BERT and its kin have a causal class too, but their checkpoints look both ways.
    is_encoder = kind in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(
        config, "is_decoder", False
    )
    if not has_causal_class or is_encoder or config.is_encoder_decoder:
        raise InputError(
            f"{name} is a {kind} model, not a causal language model. "
            "Give one that continues text, such as openai-community/gpt2."
        )


def _find_room(
    source: Source,
    config: PreTrainedConfig,
    parameters: int,
    dtype: DtypeName,
    devices: list[torch.device],
    reporter: Reporter,
) -> list[torch.device]:
    """The first of `devices` if the model fits there, else all of them."""
    # A quantized checkpoint is counted at four bits, so that it is never refused wrongly.
    quantized = getattr(config, "quantization_config", None)
    weights = parameters * (0.5 if quantized else getattr(torch, dtype).itemsize)
    needed = int(weights * (1 + WORKING_SHARE)) + WORKING_BYTES
    if needed <= hardware.free_memory(devices[0]):
        devices = devices[:1]
    free = sum(map(hardware.free_memory, devices))
    place = (
        f"{len(devices)} cards have"
        if devices[1:]
        else f"{hardware.describe_device(devices[0])} has"
    )
    size = f"{parameters / 1e9:.1f}B" if parameters >= 1e9 else f"{parameters / 1e6:.3g}M"
    facts = (
        f"{source.name} has {size} parameters and needs about {gigabytes(needed)} in {dtype}; "
        f"{place} {gigabytes(free)} free."
    )
    if needed > free:
        halve = "--dtype bfloat16, " if dtype == "float32" else ""
        more = "a higher --max-memory, " if hardware.is_limited() else ""
        raise InputError(f"{facts} Use {more}{halve}another --device or a smaller model.")
    reporter.note(facts)
    return devices


@contextmanager
def explained(source: Source) -> Iterator[None]:
    """Turns whatever transformers raises about a model's files into one message."""
    try:
        yield
    except (InputError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise InputError(
                f"{source.name} needs its own Python code to load. Read that code, and "
                "if you trust it, add --trust-remote-code."
            ) from error
        raise InputError(f"Cannot load {source.name}: {first_line(error)}") from error
