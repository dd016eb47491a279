"""Fits output rows on stored hidden states. The fit is convex, and makes no pass through the model.

A row begins as a guess, is raised or lowered to the frequency of a typical token, and then moves
as little as it can to be written where a prompt asks for it.
"""

import math
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import softplus

from glitchprober.engine.repair.embedding.output_layer import OutputLayer, States
from glitchprober.engine.repair.embedding.teachers import Teacher
from glitchprober.engine.settings import TrainingSettings

ITERATIONS = 100  # at most
TYPICAL_TOKENS = 512  # of which the median frequency is taken


class OutputFit:
    def __init__(self, layer: OutputLayer, ordinary: States, settings: TrainingSettings) -> None:
        self._layer, self._ordinary, self._settings = layer, ordinary, settings
        some = layer.sample[:: len(layer.sample) // TYPICAL_TOKENS + 1]
        self._typical = self._log_frequencies(some, layer.rows(some)).median()
        hidden = ordinary.hidden.double()
        moments = hidden.T @ hidden / len(hidden)
        # Added to a row, this raises its logit by 1 at every state.
        self._lift = _ridge(moments, hidden.mean(0), 1e-3 * hidden.var(0).mean()).float()
        # A move costs little along the ways in which sound rows vary, unless it shows in
        # ordinary text. Over this basis, the cost is the square of a move's length.
        cost = settings.move_cost * layer.spread.double().cholesky_inverse()
        cost += settings.logit_cost * moments
        self._basis = torch.linalg.cholesky(cost.inverse()).float()

    def guess(self, teachers: list[Teacher]) -> Tensor:
        """The mean of the teacher's output rows. A token that is its own teacher has lost its
        row, and gets what its input row predicts."""
        rows = []
        for teacher in teachers:
            if teacher.kind == "itself":
                rows.append(self._predicted(teacher.token))
            else:
                rows.append(self._layer.rows(torch.tensor(teacher.ids)).mean(0))
        return torch.stack(rows)

    def fit(self, tokens: Tensor, guess: Tensor, copying: States) -> Tensor:
        """Each token is to be written at its own `copying` states [tokens, prompts], and not at
        the others', of which there may be more. In ordinary text it is to be written no more often
        than a typical token."""
        layer, (count, prompts) = self._layer, copying.log_totals.shape
        start = guess - self._excess(tokens, guess)[:, None] * self._lift
        is_own = torch.eye(len(tokens), count, dtype=torch.bool, device=guess.device)
        signs = torch.where(is_own, -1.0, 1.0).repeat_interleave(prompts, 1)
        move = torch.zeros_like(start, requires_grad=True)
        optimizer = torch.optim.LBFGS(
            [move], max_iter=ITERATIONS, history_size=20, line_search_fn="strong_wolfe"
        )

        def loss() -> Tensor:
            optimizer.zero_grad()
            rows = start + move @ self._basis.T
            mistakes = (
                softplus(signs * layer.log_odds(tokens, rows, copying.flat())).sum() / prompts
            )
            total = (
                mistakes + self._excess(tokens, rows).relu().square().sum() + move.square().sum()
            )
            total.backward()
            return total

        optimizer.step(loss)
        fitted: Tensor = start + move.detach() @ self._basis.T
        return fitted

    def _excess(self, tokens: Tensor, rows: Tensor) -> Tensor:
        return self._log_frequencies(tokens, rows) - self._typical

    def _log_frequencies(self, tokens: Tensor, rows: Tensor) -> Tensor:
        odds = self._layer.log_odds(tokens, rows, self._ordinary)
        return odds.logsumexp(1) - math.log(odds.shape[1])

    def _predicted(self, token: int) -> Tensor:
        mean_input, weights, mean_output = self._regression
        return (self._layer.model.embeddings[token] - mean_input) @ weights + mean_output

    @cached_property
    def _regression(self) -> tuple[Tensor, Tensor, Tensor]:
        """From sound tokens' input rows to their output rows."""
        layer = self._layer
        inputs, outputs = layer.model.embeddings[layer.sample].float(), layer.rows(layer.sample)
        centred = inputs - inputs.mean(0)
        moments = centred.T @ centred
        penalty = self._settings.ridge * moments.diagonal().mean()
        return inputs.mean(0), _ridge(moments, centred.T @ outputs, penalty), outputs.mean(0)


def _ridge(moments: Tensor, targets: Tensor, penalty: Tensor) -> Tensor:
    solution: Tensor = torch.linalg.solve(
        moments + penalty * torch.eye(len(moments)).to(moments), targets
    )
    return solution
