"""Writes a copy of a GGUF file with new rows. All else is copied byte for byte."""

import struct
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from gguf import GGMLQuantizationType, ReaderTensor, dequantize, quantize

from glitchprober.engine.jobs.progress import Reporter
from glitchprober.engine.model.gguf.file import INPUTS, OUTPUTS, GgufFile
from glitchprober.engine.records.drift import Side
from glitchprober.engine.repair.embedding.patch import NewRows
from glitchprober.engine.steps import Steps

CHUNK_ROWS = 8192


class Written(NamedTuple):
    shape: list[int]  # as in the file, the fastest axis first
    kind: GGMLQuantizationType
    data: Any

    @classmethod
    def of(cls, tensor: ReaderTensor) -> "Written":
        return cls(tensor.shape.tolist(), tensor.tensor_type, tensor.data)


def write_gguf(
    source: GgufFile, inputs: NewRows, outputs: NewRows, path: Path, reporter: Reporter
) -> Steps[None]:
    """A split file becomes one. Tied matrices part if their rows differ."""
    tensors = {name: Written.of(tensor) for name, tensor in source.tensors.items()}
    tensors[INPUTS] = _with_rows(source, "input", inputs, reporter)
    if OUTPUTS in tensors or not inputs.equals(outputs):
        tensors[OUTPUTS] = _with_rows(source, "output", outputs, reporter)
    alignment = int(source.readers[0].alignment)
    with path.open("wb") as file:
        _write_header(source, tensors, alignment, file)
        for done, tensor in enumerate(tensors.values()):
            reporter.stage("save", done, len(tensors))
            file.write(bytes(-file.tell() % alignment))
            file.write(tensor.data.data)
            yield
        file.write(bytes(-file.tell() % alignment))


def _with_rows(source: GgufFile, side: Side, rows: NewRows, reporter: Reporter) -> Written:
    old = Written.of(source.matrix(side))
    if not len(rows.ids):
        return old
    kind = source.written_type(side)
    if kind == old.kind:
        data = np.array(old.data)
    else:
        reporter.note(f"The {side} matrix is saved as {kind.name}: {old.kind.name} has no writer.")
        chunks = np.array_split(old.data, len(old.data) // CHUNK_ROWS + 1)
        data = np.concatenate([quantize(dequantize(chunk, old.kind), kind) for chunk in chunks])
    data[rows.ids.numpy()] = quantize(rows.rows.numpy(), kind)
    return Written(old.shape, kind, data)


def _write_header(
    source: GgufFile, tensors: dict[str, Written], alignment: int, file: BinaryIO
) -> None:
    """The gguf package's writer would decode and encode every value."""
    fields = source.readers[0].fields.values()
    kept = [field for field in fields if not field.name.startswith(("GGUF.", "split."))]
    file.write(struct.pack("<4sIQQ", b"GGUF", source.get("GGUF.version"), len(tensors), len(kept)))
    for field in kept:
        file.writelines(part.tobytes() for part in field.parts)
    offset = 0
    for name, (shape, kind, data) in tensors.items():
        key = name.encode()
        layout = f"<Q{len(key)}sI{len(shape)}QIQ"
        file.write(struct.pack(layout, len(key), key, len(shape), *shape, kind, offset))
        offset += data.nbytes + -data.nbytes % alignment
