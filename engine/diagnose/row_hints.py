"""What the two embedding matrices suggest about a token, beyond the vocabulary's indicators."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from glitchprober.engine.diagnose.noise import CHUNK_ROWS, NoiseTest
from glitchprober.engine.model.language_model import LanguageModel
from glitchprober.engine.records.vocabulary import Vocabulary

NEIGHBOURS, NEIGHBOURS_TOGETHER = 5, 128


class NoHints:
    """Where the rows cannot be seen."""

    def is_one_row(self, token: int) -> bool:
        return False

    def noisy_outputs(self, tokens: list[int]) -> dict[int, float]:
        return {}

    def noisy_on_both_sides(self, tokens: list[int]) -> set[int]:
        return set()

    def odd_outputs(self, tokens: list[int]) -> set[int]:
        """Any might be."""
        return set(tokens)

    def twins(self, token: int) -> list[int]:
        return [token]

    def was_copied(self, token: int) -> bool:
        return False

    def neighbours(self, tokens: list[int]) -> list[list[tuple[int, float]]]:
        return [[] for _ in tokens]


class RowHints(NoHints):
    def __init__(self, model: LanguageModel, vocabulary: Vocabulary) -> None:
        self._model, self._vocabulary = model, vocabulary

    def is_one_row(self, token: int) -> bool:
        """By the values, since a model may have been untied."""
        rows = self._model.embeddings[token], self._model.output_embeddings[token]
        return torch.equal(*(row.cpu() for row in rows))

    def noisy_outputs(self, tokens: list[int]) -> dict[int, float]:
        return self._output_noise.noisy(tokens)

    def noisy_on_both_sides(self, tokens: list[int]) -> set[int]:
        noisy = set(self.noisy_outputs(tokens))
        if noisy and not self._model.is_tied:
            noisy &= set(NoiseTest(self._model.embeddings).noisy(tokens))
        return noisy

    def odd_outputs(self, tokens: list[int]) -> set[int]:
        """Those whose output row looks untrained, or like noise."""
        looks_untrained = self._vocabulary.output_looks_untrained
        return {*self.noisy_outputs(tokens), *(token for token in tokens if looks_untrained[token])}

    def twins(self, token: int) -> list[int]:
        """All the tokens that have this one's input row, itself among them."""
        is_candidate = self._vocabulary.indicator == 0  # as for every copy
        if not is_candidate[token]:
            return [token]
        rows, candidates = self._model.embeddings, np.flatnonzero(is_candidate)
        is_same = (rows[candidates] == rows[token]).all(1).cpu().numpy()
        return [int(twin) for twin in candidates[is_same]]

    def was_copied(self, token: int) -> bool:
        """Whether later tokens have copies of this one's row, and it is not zero."""
        twins = self.twins(token)
        return len(twins) > 1 and twins[0] == token and bool(self._model.embeddings[token].any())

    @torch.no_grad()
    def neighbours(self, tokens: list[int]) -> list[list[tuple[int, float]]]:
        found: list[list[tuple[int, float]]] = []
        for start in range(0, len(tokens), NEIGHBOURS_TOGETHER):
            some = tokens[start : start + NEIGHBOURS_TOGETHER]
            matrix, (mean, lengths) = self._model.embeddings, self._centre
            rows = normalize(matrix[some].float() - mean)
            products = torch.cat([rows @ chunk.float().T for chunk in matrix.split(CHUNK_ROWS)], 1)
            cosines = (products - (rows @ mean)[:, None]) / lengths
            cosines[range(len(some)), some] = -1
            best = cosines.topk(min(NEIGHBOURS, len(matrix)))
            for ids, values in zip(best.indices.tolist(), best.values.tolist(), strict=True):
                found.append([(t, round(value, 3)) for t, value in zip(ids, values, strict=True)])
        return found

    @cached_property
    def _centre(self) -> tuple[Tensor, Tensor]:
        """The mean input row, and each row's distance from it: infinite where it has no text."""
        chunks = self._model.embeddings.split(CHUNK_ROWS)
        mean = torch.stack([chunk.float().sum(0) for chunk in chunks]).sum(0) / self._model.rows
        lengths = torch.cat([(chunk - mean).norm(dim=1) for chunk in chunks])
        reasons = self._vocabulary.reasons
        lengths[[t for t in reasons if reasons[t] in ("padding", "partial-utf8")]] = torch.inf
        return mean, lengths.clamp(min=1e-3 * float(lengths.median()) + 1e-12)

    @cached_property
    def _output_noise(self) -> NoiseTest:
        return NoiseTest(self._model.output_embeddings)
