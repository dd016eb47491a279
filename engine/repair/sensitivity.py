"""Which directions of an input row ordinary text depends on, across all tokens."""

import torch
from torch import Tensor

from engine.model.loading import LanguageModel
from engine.model.rows import Head
from engine.repair.patch import changed_embeddings
from engine.steps import Steps

SAMPLES_PER_DIMENSION = 3
BATCH = 8
DAMPING = 0.05


def whitening(model: LanguageModel, head: Head, passages: Tensor) -> Steps[Tensor]:
    """[width, width]: the inverse square root of the Fisher information of an input row, taken on
    the model's own `passages`. Steps through it go where ordinary predictions move least."""
    width = model.embeddings.shape[1]
    fisher = torch.zeros(width, width, device=model.device)
    count = -(-SAMPLES_PER_DIMENSION * width // passages.shape[1])
    for ids in passages[:count].to(model.device).split(BATCH):
        nudge = torch.zeros(
            len(ids), ids.shape[1] - 1, width, device=ids.device, requires_grad=True
        )

        def add(_: Tensor, rows: Tensor, nudge: Tensor = nudge) -> Tensor:
            return rows + nudge.to(rows.dtype)

        with torch.enable_grad(), changed_embeddings(model, add):
            logits = head.start(len(ids)).run(ids[:, :-1], nudge.shape[1]).float()
            loss = torch.nn.functional.cross_entropy(
                logits.flatten(0, 1), ids[:, 1:].flatten(), reduction="sum"
            )
            gradients = torch.autograd.grad(loss, nudge)[0].flatten(0, 1).nan_to_num(0, 0, 0)
        directions = torch.nn.functional.normalize(gradients)
        fisher.addmm_(directions.T, directions)
        yield
    values, vectors = torch.linalg.eigh(fisher if fisher.is_cuda else fisher.cpu())
    scales = (values.clamp(min=0) / values.mean().clamp(min=1e-12) + DAMPING).rsqrt()
    matrix: Tensor = vectors * (scales / scales.square().mean().sqrt()) @ vectors.T
    return matrix.cpu()
