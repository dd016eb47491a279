"""A GGUF file, as loading sees it."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerBase

from glitchprober.engine.model.files import Files
from glitchprober.engine.model.gguf import weights
from glitchprober.engine.model.gguf.config import read_config
from glitchprober.engine.model.gguf.file import GgufFile
from glitchprober.engine.model.gguf.tokenizer import read_tokenizer


class GgufFiles(Files):
    gguf: GgufFile

    def __init__(self, path: Path) -> None:
        self.gguf = GgufFile(path)
        with torch.device("meta"):
            self.skeleton = AutoModelForCausalLM.from_config(read_config(self.gguf))

    def tokenizer(self, path: Path) -> PreTrainedTokenizerBase:
        return read_tokenizer(self.gguf)

    def module(
        self, path: Path, dtype: torch.dtype, device: torch.device, options: dict[str, Any]
    ) -> PreTrainedModel:
        return weights.load_module(self.gguf, self.skeleton, dtype, **options)
