"""New input rows and output rows, as hooks on the two layers."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from glitchprober.engine.model.language_model import LanguageModel
from glitchprober.engine.records.vocabulary import Floats
from glitchprober.engine.repair.patch import Patch, changed_embeddings
from glitchprober.engine.runs.fixes import Repair


class NewRows(NamedTuple):
    ids: Tensor  # [tokens], in order
    rows: Tensor  # [tokens, width], as a checkpoint holds them

    @classmethod
    def of(cls, rows: dict[int, Floats | None], width: int) -> "NewRows":
        ids = sorted(token for token, row in rows.items() if row is not None)
        stacked = np.array([rows[token] for token in ids], dtype=np.float32).reshape(-1, width)
        return cls(torch.tensor(ids, dtype=torch.long), torch.from_numpy(stacked))

    def to(self, matrix: Tensor) -> "NewRows":
        return NewRows(self.ids.to(matrix.device), self.rows.to(matrix.device, matrix.dtype))

    def equals(self, other: "NewRows") -> bool:
        return torch.equal(self.ids, other.ids) and torch.equal(self.rows, other.rows)

    def written_into(self, matrix: Tensor) -> Tensor:
        """A copy of `matrix` that holds these rows."""
        return matrix.index_copy(0, *self.to(matrix))


class EmbeddingPatch(Patch):
    def __init__(self, model: LanguageModel, repairs: list[Repair]) -> None:
        super().__init__(model, sorted(r.id for r in repairs), {r.id: r.spelling for r in repairs})
        inputs, outputs = model.embeddings, model.output_embeddings
        self.inputs = NewRows.of({r.id: r.row for r in repairs}, inputs.shape[1])
        self.outputs = NewRows.of({r.id: r.output_row for r in repairs}, outputs.shape[1])
        self._inputs, self._outputs = self.inputs.to(inputs), self.outputs.to(outputs)

    @contextmanager
    def applied(self, onward: Tensor, last: int) -> Iterator[None]:
        output_layer = self.model.module.get_output_embeddings()
        with (
            changed_embeddings(self.model, self._read),
            output_layer.register_forward_hook(self._write),
        ):
            yield

    def _read(self, ids: Tensor, embedded: Tensor) -> Tensor:
        tokens, rows = self._inputs
        if not len(tokens):
            return embedded
        places = torch.searchsorted(tokens, ids.contiguous()).clamp(max=len(tokens) - 1)
        patched = rows[places] * self.model.embedding_scale
        return torch.where((tokens[places] == ids)[..., None], patched, embedded)

    def _write(self, layer: Any, inputs: tuple[Tensor, ...], logits: Tensor) -> None:
        tokens, rows = self._outputs
        bias = None if layer.bias is None else layer.bias[tokens]
        patched = torch.nn.functional.linear(inputs[0].to(rows.device), rows, bias)
        logits[..., tokens.to(logits.device)] = patched.to(logits.device)
