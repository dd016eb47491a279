"""Keeps trained rows to the model's original predictions while they learn."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from engine.model.kernels.onednn import rounding
from engine.repair.anchors import GROUP, PART, Anchors
from engine.steps import Steps

SURVEYS = 4  # random gradients of each context's predictions
DECAY = 0.025  # the share of a row's change that each step takes back
SLACK = 0.1  # a direction that was found sensitive once keeps about this share of a step


class Hold:
    """A penalty on the sway of each token's predictions, and steps that avoid causing it.

    Those predictions depend on few directions of the row. Each gradient that is seen, in the
    survey or from the penalty, names one, and later steps are turned away from all that were named.
    """

    def __init__(
        self,
        anchors: Anchors,
        tokens: list[int],
        originals: Tensor,
        weights: Tensor,  # [tokens]: of the square sway, against a lesson's loss
        freedoms: Tensor,  # [tokens]: about how far each row may move, where 1 is usual
        whitening: Tensor,  # what all tokens' sensitive directions have in common
    ) -> None:
        self._originals, self._decays = originals, DECAY / freedoms[:, None] ** 2
        self._anchors, self._tokens, self._weights = anchors, tokens, weights
        self._whitening = whitening
        # B, for each token: with the named directions as G, I - B'B is (I + G'G / SLACK)^-1.
        self._basis = originals.new_zeros(len(tokens), 0, originals.shape[1])

    def survey(self, rows: Tensor) -> Steps[None]:
        """Names the directions that matter at `rows`, before any harm is done."""
        each, found = self._anchors.each, []
        picks = self._anchors.picks(self._tokens, range(each))
        random, rows = torch.Generator().manual_seed(0), rows.repeat_interleave(each, 0)
        for start in range(0, len(picks), PART):
            part = rows[start : start + PART].requires_grad_()
            with torch.enable_grad(), rounding():
                sways = self._anchors.sways(picks[start : start + PART], part)
            gradients: list[Tensor] = []
            for _ in range(SURVEYS):
                signs = torch.randn(sways.shape, generator=random).sign().to(sways)
                gradients += torch.autograd.grad(sways, part, signs, retain_graph=True)
                yield
            found.append(torch.stack(gradients, 1))
        everyone = torch.arange(len(self._tokens), device=rows.device)
        self._avoid(everyone, torch.cat(found).view(len(everyone), each * SURVEYS, -1))

    def gradient(self, active: Tensor, rows: Tensor, step: int) -> Tensor:
        """Of the penalty on the `active` tokens' `rows`, in this step's contexts."""
        turns = range(step * GROUP, (step + 1) * GROUP)
        picks = self._anchors.picks([self._tokens[n] for n in active.tolist()], turns)
        copies = rows.detach().repeat_interleave(len(turns), 0).requires_grad_()
        with torch.enable_grad(), rounding():
            penalty = self._anchors.sways(picks, copies).square().sum()
        gradients = torch.autograd.grad(penalty, copies)[0].view(len(active), len(turns), -1)
        self._avoid(active, gradients)
        return self._weights[active, None] * gradients.mean(1)

    def turn(self, active: Tensor, vectors: Tensor) -> Tensor:
        """Gradients [active, any, width] as steps."""
        return self._spare(active, vectors @ self._whitening) @ self._whitening

    def decayed(self, active: Tensor, rows: Tensor) -> Tensor:
        """A change that no lesson renews fades, since it may do harm in contexts not seen."""
        return rows.lerp(self._originals[active], self._decays[active])

    def _spare(self, active: Tensor, whitened: Tensor) -> Tensor:
        basis = self._basis[active]
        return whitened - whitened @ basis.mT @ basis

    def _avoid(self, active: Tensor, gradients: Tensor) -> None:
        named = normalize(gradients.nan_to_num(0, 0, 0) @ self._whitening, dim=-1)
        new = self._spare(active, named)
        overlaps = new @ named.mT + SLACK * torch.eye(named.shape[1], device=named.device)
        added = named.new_zeros(len(self._tokens), *named.shape[1:])
        added[active] = torch.linalg.solve_triangular(
            torch.linalg.cholesky(overlaps), new, upper=False
        )
        self._basis = torch.cat([self._basis, added], 1)
