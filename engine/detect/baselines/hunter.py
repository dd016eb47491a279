"""GlitchHunter: glitch tokens lie close together, so test a few of each cluster of embeddings."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from glitchprober.engine.detect.baselines.leiden import communities
from glitchprober.engine.records.vocabulary import Flags, Ids
from glitchprober.engine.steps import Steps, in_background, result_of

DIMENSIONS = NEIGHBOURS = 50
ROUNDS = 20  # at most
RESOLUTION = 75
TESTED_SHARE, FEWEST, MOST = 0.1, 5, 50  # of a cluster
ROWS = 1024  # whose distances are held at once


def hunt(
    embeddings: Tensor, ids: Ids, seed: int, failed: Callable[[Ids], Steps[Flags]]
) -> Steps[None]:
    """Drops the clusters in which no tested token `failed` until none is, then tests the rest."""
    rng = np.random.default_rng(seed)
    points = _reduced(embeddings, ids)
    for _ in range(ROUNDS):
        if len(ids) <= NEIGHBOURS:
            break
        edges = yield from _nearest_neighbours(points)
        clustering = in_background(partial(communities, len(ids), edges, RESOLUTION, seed))
        labels = yield from result_of(clustering)
        order = rng.permutation(len(ids))
        order = order[np.argsort(labels[order], kind="stable")]
        clusters = np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)
        tried = np.concatenate(
            [rows[: np.clip(int(TESTED_SHARE * len(rows)), FEWEST, MOST)] for rows in clusters]
        )
        kept = np.isin(labels, labels[tried[(yield from failed(ids[tried]))]])
        if kept.all():
            break
        ids, points = ids[kept], points[torch.from_numpy(kept).to(points.device)]
    yield from failed(ids)


@torch.no_grad()
def _reduced(embeddings: Tensor, ids: Ids) -> Tensor:
    parts = torch.from_numpy(ids).to(embeddings.device).split(8 * ROWS)
    mean = torch.stack([embeddings[part].float().sum(0) for part in parts]).sum(0) / len(ids)
    scatter = mean.new_zeros(len(mean), len(mean))
    for centred in (embeddings[part].float() - mean for part in parts):
        scatter.addmm_(centred.T, centred)
    axes = torch.linalg.eigh(scatter.cpu())[1][:, -DIMENSIONS:].to(mean.device)
    return torch.cat([(embeddings[part].float() - mean) @ axes for part in parts])


def _nearest_neighbours(points: Tensor) -> Steps[Ids]:
    """[edges, 2], each once."""
    squares, found = points.square().sum(1), []
    for part in points.split(ROWS):
        closeness = torch.addmm(-squares, part, points.T, alpha=2)
        found.append(closeness.topk(NEIGHBOURS + 1, sorted=False).indices.cpu().numpy())
        yield
    far, count = np.concatenate(found), len(points)
    near = np.broadcast_to(np.arange(count)[:, None], far.shape)
    pairs = np.unique((np.minimum(near, far) * count + np.maximum(near, far))[near != far])
    return np.stack(np.divmod(pairs, count), axis=1)
