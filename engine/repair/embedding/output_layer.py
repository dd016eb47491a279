"""The model in two halves: up to its last hidden states, and from those to logits."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from glitchprober.engine.model.kernels.onednn import rounding
from glitchprober.engine.model.language_model import LanguageModel
from glitchprober.engine.model.rows import Head, Rows
from glitchprober.engine.records.vocabulary import Flags

SAMPLED_ROWS = 16_384
STATES_PER_PASS = {"cpu": 128, "mps": 1024, "cuda": 4096}


class States(NamedTuple):
    """Last hidden states, and the log of what softmax divides by at each."""

    hidden: Tensor  # [..., width]
    log_totals: Tensor  # [...]

    def flat(self) -> "States":
        return States(self.hidden.flatten(0, -2), self.log_totals.flatten())


class OutputLayer:
    """Its logits leave out the broken tokens, which a teacher should neither write nor expect."""

    def __init__(self, model: LanguageModel, head: Head, broken: Flags) -> None:
        self.model, self.states_per_pass = model, STATES_PER_PASS[model.device.type]
        self._layer: Any = model.module.get_output_embeddings()
        self._broken = torch.tensor(broken.nonzero()[0], device=model.device)
        self._matrix = model.output_embeddings.contiguous()  # a CPU keeps it by column
        self._cap = getattr(model.config, "final_logit_softcapping", None)
        self._scale = 1.0 if self._cap else self._measure_scale(head)
        sound = torch.tensor((~broken).nonzero()[0])
        self.sample = sound[:: len(sound) // SAMPLED_ROWS + 1].to(model.device)
        # A root of the sound rows' covariance. `state @ spread` has the norm of the standard
        # deviation of that state's logits, and `noise @ spread.T` varies as the rows do.
        covariance = self.rows(self.sample).T.cov()
        covariance.diagonal().add_(1e-4 * covariance.diagonal().mean())
        self.spread: Tensor = torch.linalg.cholesky(covariance) * self._scale

    def hidden(self, rows: Rows, ids: Tensor, last: int) -> Tensor:
        """Appends `ids`, and gives the last states [rows, last, width] without their logits."""
        found = []

        def take(_: object, inputs: tuple[Tensor, ...]) -> tuple[Tensor]:
            found.append(inputs[0])
            return (inputs[0][:, :0].detach(),)

        with self._layer.register_forward_pre_hook(take), rounding():
            rows.run(ids, last)
        return found[0][:, -last:].to(self.model.device, torch.float32)

    def logits(self, hidden: Tensor) -> Tensor:
        """[..., vocabulary]"""
        with rounding():
            raw = self._layer(hidden.to(self._layer.weight.dtype))
        logits = self._finish(raw.to(hidden.device, torch.float32))
        logits[..., self._broken] = -torch.inf
        return logits

    def states(self, hidden: Tensor) -> States:
        parts = hidden.flatten(0, -2).split(self.states_per_pass)
        log_totals = torch.cat([self.logits(part).logsumexp(-1) for part in parts])
        return States(hidden, log_totals.view(hidden.shape[:-1]))

    def log_odds(self, tokens: Tensor, rows: Tensor, states: States) -> Tensor:
        """[tokens, states]: of each token against the sound ones, if it had its row of `rows`.
        The states are the same for all, or [tokens, states]."""
        if states.hidden.ndim == 2:
            products = rows @ states.hidden.T
        else:
            products = (states.hidden @ rows[..., None])[..., 0]
        return self.logits_with(products, tokens[:, None]) - states.log_totals

    def logits_with(self, products: Tensor, tokens: Tensor) -> Tensor:
        """Logits of `tokens`, from the products of hidden states with their rows."""
        bias = self._layer.bias
        if bias is not None:
            products = products + bias[tokens.to(bias.device)].to(products)
        return self._finish(products)

    def rows(self, tokens: Tensor) -> Tensor:
        return self._matrix[tokens.to(self._matrix.device)].to(self.model.device, torch.float32)

    def _finish(self, raw: Tensor) -> Tensor:
        if self._cap:
            capped: Tensor = torch.tanh(raw / self._cap) * self._cap
            return capped
        return raw if self._scale == 1 else raw * self._scale

    def _measure_scale(self, head: Head) -> float:
        """Cohere, Granite and others multiply the layer's output, each by a setting of its own."""
        raw = []
        with self._layer.register_forward_hook(lambda _, __, output: raw.append(output.float())):
            final = head.start(1).advance(torch.zeros(1, 1, dtype=torch.long).to(self.model.device))
        return float(final.float().abs().median() / raw[0].abs().median().to(final.device))
