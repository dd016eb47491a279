"""A loaded model, with its tokenizer and its forward path."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import torch
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from glitchprober.engine.model import hardware
from glitchprober.engine.model.adapter import embedding_scale
from glitchprober.engine.model.forward import Forward, context_length
from glitchprober.engine.model.markers import Markers, read_markers
from glitchprober.engine.records.drift import Side
from glitchprober.engine.settings import DtypeName

if TYPE_CHECKING:
    from glitchprober.engine.model.gguf.file import GgufFile

# llama.cpp and vLLM ignore or refuse a separate output matrix in these.
ALWAYS_TIED = ("gemma", "gemma2")


class Tokenized(Protocol):
    """What writing a prompt takes. A model behind a server has this much too."""

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase: ...

    @property
    def markers(self) -> Markers: ...

    @property
    def rows(self) -> int: ...

    @property
    def context_length(self) -> int: ...


@dataclass(frozen=True)
class LanguageModel:
    module: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    dtype: DtypeName
    stored_dtype: torch.dtype  # of the checkpoint
    folder: Path  # or the GGUF file
    adapter: Path | None  # a LoRA adapter on top of the model in `folder`
    forward: Forward
    non_finite_ids: list[int] = field(default_factory=list)  # their rows now hold the mean
    gguf: "GgufFile | None" = None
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

    def as_stored(self, rows: torch.Tensor, side: Side) -> torch.Tensor:
        """Rounded as a saved model will hold them, so that what is measured is what is saved."""
        if self.gguf:
            return self.gguf.as_stored(rows, side)
        return rows.to(self.stored_dtype).float()

    def free_memory(self) -> int:
        """For tensors that lie beside each layer, and so spread as the layers do."""
        return len(self.devices) * min(map(hardware.free_memory, self.devices))

    @property
    def config(self) -> PreTrainedConfig:
        return self.module.config.get_text_config()
