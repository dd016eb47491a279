"""What loading needs from a model's files, in whichever format."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from glitchprober.engine.errors import InputError, JobError, first_line

if TYPE_CHECKING:
    from glitchprober.engine.model.gguf.file import GgufFile


class Files(ABC):
    skeleton: PreTrainedModel  # without weights
    stored_dtype: torch.dtype | None = None
    gguf: "GgufFile | None" = None

    def packed_bytes(self, device: torch.device) -> float | None:
        """For each parameter, if the weights stay quantized there."""
        return None

    @abstractmethod
    def tokenizer(self, path: Path) -> PreTrainedTokenizerBase: ...

    @abstractmethod
    def module(
        self, path: Path, dtype: torch.dtype, device: torch.device, options: dict[str, Any]
    ) -> PreTrainedModel:
        """`options` are for `from_pretrained`."""


@contextmanager
def explained(name: str) -> Iterator[None]:
    """Turns whatever transformers raises about a model's files into one message."""
    try:
        yield
    except (InputError, JobError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise InputError(
                f"{name} needs its own Python code to load. Read that code, and "
                "if you trust it, add --trust-remote-code."
            ) from error
        raise InputError(f"Cannot load {name}: {first_line(error)}") from error
