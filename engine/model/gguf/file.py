"""A GGUF file's metadata and tensors, over all of its parts."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from gguf import GGMLQuantizationType, GGUFReader, ReaderTensor, dequantize, quantize
from torch import Tensor

from glitchprober.engine.errors import InputError, first_line
from glitchprober.engine.model.gguf.names import parts_of, require_gguf
from glitchprober.engine.records.drift import Side

INPUTS, OUTPUTS = "token_embd.weight", "output.weight"
# The gguf package can read the other types, the K-quants among them, but not write them.
WRITABLE = ("F32", "F16", "BF16", "Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0")


class _Reader(GGUFReader):
    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        """Several times faster than slicing the memory map, and it notices the file's end."""
        return np.frombuffer(self.data, dtype, int(count), int(offset))


class GgufFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.readers = [_open(path.with_name(name)) for name in parts_of(path.name)]
        self.tensors = {t.name: t for reader in self.readers for t in reader.tensors}
        self.architecture = self.get("general.architecture")
        if self.get("split.count", 1) != len(self.readers):
            raise InputError(
                f"{path} is one of {self.get('split.count')} parts. Keep them together, under "
                "their names that end in -00001-of-0000N.gguf."
            )
        if not (self.architecture and self.get("tokenizer.ggml.model")):
            raise InputError(f"{path} is a GGUF file, but not that of a whole language model.")

    def get(self, key: str, default: Any = None) -> Any:
        field = self.readers[0].get_field(key)
        return default if field is None else field.contents()

    def read(self, name: str) -> Tensor:
        """In float32."""
        tensor = self.tensors[name]
        return torch.from_numpy(np.require(dequantize(tensor.data, tensor.tensor_type), None, "W"))

    def matrix(self, side: Side) -> ReaderTensor:
        return self.tensors[OUTPUTS if side == "output" and OUTPUTS in self.tensors else INPUTS]

    def written_type(self, side: Side) -> GGMLQuantizationType:
        """Of that matrix, once it has new rows."""
        stored = self.matrix(side).tensor_type
        return stored if stored.name in WRITABLE else GGMLQuantizationType.Q8_0

    def as_stored(self, rows: Tensor, side: Side) -> Tensor:
        kind = self.written_type(side)
        stored = dequantize(quantize(rows.detach().float().cpu().numpy(), kind), kind)
        return torch.from_numpy(stored).to(rows.device)


def _open(path: Path) -> GGUFReader:
    require_gguf(path)
    try:
        return _Reader(path)
    except (ValueError, KeyError, IndexError, OverflowError) as error:
        cause = first_line(error)
        if "buffer" in cause:  # numpy's complaint about reading past the end
            raise InputError(f"{path} is cut short. Download or copy it again.") from error
        raise InputError(f"{path} is damaged, or newer than the gguf package: {cause}") from error
