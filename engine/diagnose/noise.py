"""Whether a row looks like noise. Its norm may be normal, so the indicator does not show it.

A trained row has neighbours, and is long along the matrix's main axes. A random one has none, and
is as long along every axis. A few trained rows are like that too, so this is a hint and no verdict.
"""

import torch
from torch import Tensor
from torch.nn.functional import normalize

SAMPLED_ROWS = 4096
MOST_COLUMNS = 1024  # noise is noise in any of them
CHUNK_ROWS = 8192
# Both are in standard deviations for a random row.
SLOPE_BELOW = 4.2  # of its squared coordinates against the log of each axis's variance
NEIGHBOUR_ABOVE = 5.4  # of its cosine with another row
TELLING_BELOW = 0.2  # the share of all rows that may look random, for the hint to mean anything


class NoiseTest:
    @torch.no_grad()
    def __init__(self, matrix: Tensor) -> None:
        self._matrix = matrix = matrix[:, :MOST_COLUMNS]
        # Noise is drawn around zero or around the mean. Without that direction, both are alike.
        step = len(matrix) // SAMPLED_ROWS + 1
        self._mean = normalize(matrix[::step].float().mean(0), dim=0)
        lengths = [self._without_mean(chunk).norm(dim=1) for chunk in matrix.split(CHUNK_ROWS)]
        self._lengths = torch.cat(lengths).clamp(min=1e-6)
        # A row would turn the axes toward itself, so even ids get those of odd rows, and back.
        self._axes = [
            self._principal_axes(matrix[1 - odd :: 2][:: step // 2 + 1]) for odd in (0, 1)
        ]
        some = list(range(0, len(matrix), len(matrix) // 64 + 1))
        self._is_telling = len(self._noisy(some)) < TELLING_BELOW * len(some)

    def noisy(self, ids: list[int]) -> dict[int, float]:
        """Those of `ids` whose rows look like noise, each with its slope: for noise, 0 ± 1."""
        return self._noisy(ids) if self._is_telling else {}

    @torch.no_grad()
    def _noisy(self, ids: list[int]) -> dict[int, float]:
        matrix, width = self._matrix, self._matrix.shape[1]
        tokens = torch.tensor(ids, dtype=torch.long, device=matrix.device)
        rows = normalize(self._without_mean(matrix[tokens]))
        slopes = rows.new_empty(len(rows))
        for odd, (axes, log_variances) in enumerate(self._axes):
            chosen = tokens % 2 == odd
            slopes[chosen] = width / 2**0.5 * (rows[chosen] @ axes).square() @ log_variances
        # The quick test leaves few rows for the slow one, and those leave as they find a neighbour.
        is_left = slopes < SLOPE_BELOW
        for start in range(0, len(matrix), CHUNK_ROWS):
            tokens, rows, slopes = tokens[is_left], rows[is_left], slopes[is_left]
            if not len(tokens):
                return {}
            chunk = matrix[start : start + CHUNK_ROWS].float()
            cosines = rows @ chunk.T / self._lengths[start : start + CHUNK_ROWS]
            others = torch.arange(start, start + len(chunk), device=matrix.device)
            cosines.masked_fill_(tokens[:, None] == others, 0)
            is_left = cosines.amax(1) < NEIGHBOUR_ABOVE / width**0.5
        return dict(zip(tokens[is_left].tolist(), slopes[is_left].tolist(), strict=True))

    def _principal_axes(self, sample: Tensor) -> tuple[Tensor, Tensor]:
        """[width, axes], and the log of their variances, centred and of length 1."""
        directions = normalize(self._without_mean(sample))
        variances, axes = torch.linalg.eigh((directions.T @ directions).cpu())
        logs = variances[1:].clamp(min=1e-12).log()  # the first is the mean's
        return axes[:, 1:].to(sample.device), normalize(logs - logs.mean(), dim=0).to(sample.device)

    def _without_mean(self, rows: Tensor) -> Tensor:
        return rows.float() - (rows.float() @ self._mean)[:, None] * self._mean
