"""Loads a causal language model, after saying what it needs and checking that it fits."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.models.auto import modeling_auto

from engine.errors import InputError, first_line
from engine.model import hardware
from engine.model.download import download
from engine.model.forward import Forward
from engine.model.kernels import use_fast_kernels
from engine.model.source import Source
from engine.progress import Reporter, gigabytes
from engine.settings import DtypeName, Settings
from engine.steps import Steps

# Room for the smallest useful batch, as a share of the weights and on top of them.
WORKING_SHARE, WORKING_BYTES = 0.05, 750_000_000


@dataclass(frozen=True)
class LanguageModel:
    module: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    dtype: DtypeName
    stored_dtype: torch.dtype  # of the checkpoint
    folder: Path
    forward: Forward

    @property
    def device(self) -> torch.device:
        return self.module.device

    @property
    def config(self) -> PreTrainedConfig:
        return self.module.config.get_text_config()


def fetch_model(
    source: Source, settings: Settings, reporter: Reporter
) -> Steps[Callable[[], LanguageModel]]:
    """Checks and downloads the model. What it returns loads the weights, in one long step."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    device = hardware.choose_device(settings.device)
    trust = settings.trust_remote_code
    with _explained(source):
        revision = None if source.is_folder else source.revision
        config = AutoConfig.from_pretrained(source.name, revision=revision, trust_remote_code=trust)
        _require_causal(source, config)
        stored_dtype: Any = config.dtype
        with torch.device("meta"):
            skeleton = AutoModelForCausalLM.from_config(config, trust_remote_code=trust)
    parameters = skeleton.num_parameters()
    dtype = settings.dtype
    if dtype == "auto":
        dtype = hardware.choose_dtype(device, parameters, stored_dtype)
    _require_room(source, config, parameters, dtype, device, reporter)
    yield

    folder = yield from download(source, trust, reporter)
    reporter.stage("load")
    yield
    return partial(_load, source, folder, trust, device, dtype, stored_dtype or torch.float32)


def _load(
    source: Source,
    folder: Path,
    trust: bool,
    device: torch.device,
    dtype: DtypeName,
    stored_dtype: torch.dtype,
) -> LanguageModel:
    with _explained(source):
        local: dict[str, Any] = {"trust_remote_code": trust, "local_files_only": True}
        tokenizer = AutoTokenizer.from_pretrained(folder, **local)
        if not tokenizer.encode("a", add_special_tokens=False):
            raise InputError(f"{source.name} has no tokenizer files. Save the tokenizer there too.")
        # Eager attention is the one that applies soft caps and returns its patterns.
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            folder,
            dtype=getattr(torch, dtype),
            device_map={"": device},
            attn_implementation="eager",
            output_loading_info=True,
            **local,
        )
    module, report = loaded
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"{source.name} lacks weights that a causal language model needs, such as "
            f"{missing[0]}. Give a checkpoint that can generate text."
        )
    module.eval().requires_grad_(False)
    use_fast_kernels(module)
    return LanguageModel(module, tokenizer, dtype, stored_dtype, folder, Forward(module))


def _require_causal(source: Source, config: PreTrainedConfig) -> None:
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
            f"{source.name} is a {kind} model, not a causal language model. "
            "Give one that continues text, such as openai-community/gpt2."
        )


def _require_room(
    source: Source,
    config: PreTrainedConfig,
    parameters: int,
    dtype: DtypeName,
    device: torch.device,
    reporter: Reporter,
) -> None:
    # A quantized checkpoint is counted at four bits, so that it is never refused wrongly.
    quantized = getattr(config, "quantization_config", None)
    weights = parameters * (0.5 if quantized else getattr(torch, dtype).itemsize)
    needed, free = int(weights * (1 + WORKING_SHARE)) + WORKING_BYTES, hardware.free_memory(device)
    size = f"{parameters / 1e9:.1f}B" if parameters >= 1e9 else f"{parameters / 1e6:.3g}M"
    facts = (
        f"{source.name} has {size} parameters and needs about {gigabytes(needed)} in {dtype}; "
        f"{hardware.describe_device(device)} has {gigabytes(free)} free."
    )
    if needed > free:
        halve = "--dtype bfloat16, " if dtype == "float32" else ""
        raise InputError(f"{facts} Use {halve}another --device or a smaller model.")
    reporter.note(facts)


@contextmanager
def _explained(source: Source) -> Iterator[None]:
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
