"""New input rows for some tokens, as the model meets them."""

from contextlib import AbstractContextManager

import numpy as np
import torch
from torch import Tensor

from engine.model.loading import LanguageModel
from engine.repair.patch import Patch, changed_embeddings
from engine.runs.fixes import Repair


class EmbeddingPatch(Patch):
    def __init__(self, model: LanguageModel, repairs: list[Repair]) -> None:
        repairs = sorted(repairs, key=lambda repair: repair.id)
        super().__init__(model, [r.id for r in repairs], {r.id: r.spelling for r in repairs})
        self.rows = torch.from_numpy(np.array([r.row for r in repairs], dtype=np.float32))
        self._outputs = (self.rows * embedding_scale(model)).to(model.device, model.module.dtype)

    def applied(self, onward: Tensor, last: int) -> AbstractContextManager[object]:
        return changed_embeddings(self.model, self._replace)

    def _replace(self, ids: Tensor, output: Tensor) -> Tensor:
        if not self.ids:
            return output
        places = torch.searchsorted(self._ids, ids.contiguous()).clamp(max=len(self.ids) - 1)
        return torch.where((self._ids[places] == ids)[..., None], self._outputs[places], output)


def embedding_scale(model: LanguageModel) -> float:
    """Gemma and others multiply a row as they look it up."""
    return float(getattr(model.module.get_input_embeddings(), "embed_scale", 1.0))
