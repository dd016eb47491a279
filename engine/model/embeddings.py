"""A model's two embedding matrices, kept apart from it to set against a later model's."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from glitchprober.engine.model.language_model import LanguageModel

COMPARED_ROWS = 1024
RELATED_ABOVE = 0.5  # a cosine: near 1 after fine-tuning, and near 0 for a model trained apart


@dataclass(frozen=True)
class Embeddings:
    inputs: Tensor  # [rows, width], on the CPU
    outputs: Tensor
    entries: dict[str, int]  # of the tokenizer's vocabulary

    @classmethod
    def of(cls, model: LanguageModel) -> Self:
        inputs = outputs = model.embeddings.detach().to("cpu", copy=True)
        if not model.is_tied:
            outputs = model.output_embeddings.detach().to("cpu", copy=True)
        return cls(inputs, outputs, model.tokenizer.get_vocab())

    def matching_ids(self, model: LanguageModel) -> dict[int, int]:
        """For each of the model's tokens, its id here. Two fine-tunes may give one id to
        different tokens, so they are matched by the vocabulary's entries."""
        own, rows, their_rows = model.tokenizer.get_vocab(), model.rows, len(self.inputs)
        pairs = ((own[entry], self.entries[entry]) for entry in own if entry in self.entries)
        return {ours: theirs for ours, theirs in pairs if ours < rows and theirs < their_rows}

    def is_related(self, model: LanguageModel, their_ids: dict[int, int]) -> bool:
        """Whether a row from here would mean in the model what it means here."""
        if self.inputs.shape[1:] != model.embeddings.shape[1:] or not their_ids:
            return False
        some = sorted(their_ids)[:: len(their_ids) // COMPARED_ROWS + 1]
        own = model.embeddings[some].float().cpu()
        theirs = self.inputs[[their_ids[token] for token in some]].float()
        cosines = torch.cosine_similarity(own - own.nanmean(0), theirs - theirs.nanmean(0))
        return bool(cosines.nanmedian() > RELATED_ABOVE)
