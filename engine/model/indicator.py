"""How well trained each token's embedding looks, from the weights alone.

Training grows an input row, so where embeddings are untied the measure is that row's norm. A tied
row is also pushed by the output layer, the same way for every token that never occurs. There the
measure is its cosine distance from the unused rows, which form the vocabulary's densest cluster.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from glitchprober.engine.records.vocabulary import Flags, Floats

CHUNK_ROWS = 8192
SKETCH_WIDTH = 64
SAME_DIRECTION = 0.99  # cosine, after centring
MAX_CANDIDATES = 2048
NEAR_MEAN = 0.1  # of the median distance from it; a few steps of training move a new row less

UNTRAINED_BELOW = 0.5
# A chat marker that only fine-tuning has trained works well, though its tied row has moved little:
# SmolLM2's are at 0.02, and unused rows at 0.0001 to 0.003.
TIED_CONTROL_UNTRAINED_BELOW = 0.01


@torch.no_grad()
def embedding_indicator(inputs: Tensor, tied: bool, testable: Flags) -> Floats:
    """One figure for each row of `inputs` [rows, width]; the median testable token has 1."""
    chunks = inputs.split(CHUNK_ROWS)
    mean = torch.stack([chunk.float().nan_to_num().sum(0) for chunk in chunks]).sum(0) / len(inputs)
    basis = torch.randn(inputs.shape[1], SKETCH_WIDTH, generator=torch.Generator().manual_seed(0))
    basis = basis.to(inputs.device)
    norms = torch.cat([chunk.float().norm(dim=1) for chunk in chunks]).cpu()
    sketch = torch.cat([(chunk.float() - mean) @ basis for chunk in chunks]).cpu()

    blank = _never_trained(inputs, norms, sketch)
    unused = _densest_cluster(inputs, mean, sketch, ~blank) if tied else None
    if unused is None:
        values = norms
    else:
        values = 1 - torch.cat([normalize(chunk.float()) @ unused for chunk in chunks]).cpu()
    indicator = values.masked_fill(blank, 0).clamp(min=0).numpy()
    typical = indicator[testable & (indicator > 0)]
    return indicator / np.median(typical) if len(typical) else indicator


def looks_untrained(indicator: Floats, tied: bool, control: Flags) -> Flags:
    return indicator < np.where(control & tied, TIED_CONTROL_UNTRAINED_BELOW, UNTRAINED_BELOW)


def _never_trained(inputs: Tensor, norms: Tensor, sketch: Tensor) -> Tensor:
    """Rows as resizing a matrix leaves them: zero, the mean of the others, or a copy of one."""
    spread = sketch.norm(dim=1)
    blank: Tensor = ~(norms > 1e-3 * norms.nanmedian()) | (spread < NEAR_MEAN * spread.nanmedian())
    order = sketch[:, 0].argsort()  # copies end up side by side
    gaps = (sketch[order[1:]] - sketch[order[:-1]]).norm(dim=1)
    close = (gaps < 1e-3 * spread.nanmedian()).nonzero()[:, 0]
    left, right = order[close], order[close + 1]
    same = (inputs[left] == inputs[right]).all(1).cpu()
    blank[left[same]] = blank[right[same]] = True
    return blank


def _densest_cluster(inputs: Tensor, mean: Tensor, sketch: Tensor, usable: Tensor) -> Tensor | None:
    """The direction of the largest group of rows that point the same way, if there is one."""
    ids = usable.nonzero()[:, 0]
    if len(ids) < 2:
        return None
    directions = normalize(sketch[ids])
    # Comparing all pairs is too slow. Rows that point the same way mostly agree in the signs of
    # their sketch, so sorting by those signs, a few times over, puts them side by side.
    closeness = torch.zeros(len(ids))
    for signs in (directions > 0).split(16, dim=1):
        order = (signs * 2 ** torch.arange(16)).sum(1).argsort(stable=True)
        cosines = (directions[order[1:]] * directions[order[:-1]]).sum(1)
        for side in (order[1:], order[:-1]):
            closeness[side] = torch.maximum(closeness[side], cosines)
    candidates = inputs[ids[closeness.topk(min(MAX_CANDIDATES, len(ids))).indices]].float()
    centred = normalize(candidates - mean)
    neighbours = centred @ centred.T > SAME_DIRECTION
    cluster = neighbours[neighbours.sum(1).argmax()]
    return normalize(candidates[cluster].mean(0), dim=0) if cluster.sum() > 1 else None
