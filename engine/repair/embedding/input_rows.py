"""Trains input rows, so that the model goes on after each token as it does after its teacher."""

import math
from collections.abc import Callable, Iterator
from itertools import cycle, islice

import torch
from torch import Tensor

from glitchprober.engine.repair.embedding.contexts import Contexts
from glitchprober.engine.repair.embedding.output_layer import OutputLayer
from glitchprober.engine.repair.embedding.student import (
    CopyPrompt,
    copying_log_probabilities,
    states_in_contexts,
)
from glitchprober.engine.repair.embedding.teachers import Teacher
from glitchprober.engine.settings import TrainingSettings
from glitchprober.engine.steps import Steps

SAMPLED_ROWS = 1024  # of which the spread is taken
ENOUGH = math.log(0.5)  # an answer that likely is the one that greedy decoding gives


class InputTraining:
    def __init__(
        self, layer: OutputLayer, teachers: list[Teacher], settings: TrainingSettings
    ) -> None:
        self._layer, self._teachers, self._settings = layer, teachers, settings
        self._tokens = torch.tensor([t.token for t in teachers], device=layer.model.device)
        # Where an output row of its own is fitted afterwards, that sees to the copying.
        self._learns_to_copy = layer.model.must_stay_tied or not teachers[0].changes_output

    def train(
        self, contexts: list[Contexts], prompts: list[CopyPrompt], report: Callable[[float], None]
    ) -> Steps[Tensor]:
        """Each row starts as the mean of its teacher's."""
        settings, matrix = self._settings, self._layer.model.embeddings
        start = torch.stack([matrix[teacher.ids].float().mean(0) for teacher in self._teachers])
        spread = matrix[:: len(matrix) // SAMPLED_ROWS + 1].float().std(0).median()
        rates = [
            [settings.working_rate if teacher.kind == "itself" else settings.learning_rate]
            for teacher in self._teachers
        ]
        scale = spread * start.new_tensor(rates)
        change = torch.zeros_like(start, requires_grad=True)
        optimizer = torch.optim.Adam([change], lr=1.0, betas=(settings.momentum, 0.999))
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, settings.steps)
        batches = _batches(contexts, settings.positions)
        for step, batch, prompt in zip(range(settings.steps), batches, cycle(prompts)):
            with torch.enable_grad():
                torch.autograd.backward(self._imitation_loss(batch, start + change * scale))
                if self._learns_to_copy:
                    torch.autograd.backward(self._copy_loss(prompt, start + change * scale))
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            report((step + 1) / settings.steps)
            yield
        return start + change.detach() * scale

    def _imitation_loss(self, batch: Contexts, inputs: Tensor) -> Tensor:
        layer, teacher = self._layer, batch.teacher
        hidden = states_in_contexts(layer, batch, inputs)
        # Hidden states are compared by how much they differ in the logits of sound tokens.
        distances = ((hidden - teacher.hidden) @ layer.spread).square().sum(-1)
        losses = self._divergences(batch, hidden) + self._settings.hidden_weight * distances
        return losses.sum() / self._settings.positions

    def _divergences(self, batch: Contexts, hidden: Tensor) -> Tensor:
        """[rows, positions]: KL, among the teacher's likeliest tokens."""
        layer, likeliest = self._layer, batch.teacher.likeliest
        rows = layer.rows(likeliest)  # [rows, positions, likeliest, width]
        taught, predicted = (
            layer.logits_with((rows @ states[..., None])[..., 0], likeliest).log_softmax(-1)
            for states in (batch.teacher.hidden, hidden)
        )
        return (taught.exp() * (taught - predicted)).sum(-1)

    def _copy_loss(self, prompt: CopyPrompt, inputs: Tensor) -> Tensor:
        layer = self._layer
        outputs = inputs if layer.model.must_stay_tied else layer.rows(self._tokens)
        copied = copying_log_probabilities(layer, prompt, self._teachers, inputs, outputs)
        return self._settings.copy_weight * (ENOUGH - copied).relu().sum()


def _batches(contexts: list[Contexts], positions: int) -> Iterator[Contexts]:
    """The shapes take turns. A batch has about that many positions of each token."""

    def parts(shape: Contexts) -> Iterator[Contexts]:
        count = max(1, positions // shape.teacher.hidden.shape[1])
        own = [(shape.owners == owner).nonzero()[:, 0].tolist() for owner in shape.owners.unique()]
        queues = [(cycle(rows), min(count, len(rows))) for rows in own]
        while True:
            yield shape.part(torch.tensor([r for rows, size in queues for r in islice(rows, size)]))

    return map(next, cycle([parts(shape) for shape in contexts]))
