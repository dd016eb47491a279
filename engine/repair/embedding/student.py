"""Runs the model on a block's tokens with rows that are being tried."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from engine.model.kernels.onednn import rounding
from engine.model.loading import LanguageModel
from engine.model.prompts import compile_probe
from engine.model.rows import Head, Rows
from engine.probe import Probe
from engine.repair.embedding.contexts import Contexts
from engine.repair.embedding.output_layer import OutputLayer, States
from engine.repair.patch import leading_rows
from engine.steps import Steps
from profiles.probe import ProbeSpec


@dataclass
class CopyPrompt:
    """Asks for a token again. Its head is run when it is first needed."""

    model: LanguageModel
    spec: ProbeSpec

    @cached_property
    def probe(self) -> Probe:
        return compile_probe(self.spec, self.model)

    @cached_property
    def head(self) -> Head:
        with rounding():
            return self.model.forward.head(self.probe.head_ids)


def states_in_contexts(layer: OutputLayer, contexts: Contexts, inputs: Tensor) -> Tensor:
    """[rows, positions, width], where the teacher has its own. `inputs` are the block's rows."""
    rows = contexts.openings.fork(contexts.opening_of.tolist())
    following = contexts.teacher.next_ids[:, :-1]
    return _states(layer, rows, inputs[contexts.owners], following, following.shape[1] + 1)


def states_in_copying(layer: OutputLayer, prompt: CopyPrompt, inputs: Tensor) -> Tensor:
    """[tokens, width], where each should be written."""
    tail = torch.tensor(prompt.probe.tail_ids, device=inputs.device).expand(len(inputs), -1)
    return _states(layer, prompt.head.start(len(inputs)), inputs, tail, 1)[:, 0]


def copying_states(layer: OutputLayer, prompts: list[CopyPrompt], inputs: Tensor) -> Steps[States]:
    """[tokens, prompts]"""
    found = []
    for prompt in prompts:
        with torch.no_grad():
            found.append(states_in_copying(layer, prompt, inputs))
        yield
    return layer.states(torch.stack(found, 1))


def _states(layer: OutputLayer, rows: Rows, inputs: Tensor, following: Tensor, last: int) -> Tensor:
    ids = torch.cat([following.new_zeros(len(following), 1), following], 1)
    with leading_rows(layer.model, inputs * layer.model.embedding_scale):
        return layer.hidden(rows, ids, last)
