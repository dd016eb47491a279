"""Runs the model on a block's tokens with rows that are being tried."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from glitchprober.engine.model.kernels.onednn import rounding
from glitchprober.engine.model.language_model import LanguageModel
from glitchprober.engine.model.rows import Head, Rows
from glitchprober.engine.probes.prompts import compile_probe
from glitchprober.engine.records.probe import Probe
from glitchprober.engine.repair.embedding.contexts import Contexts
from glitchprober.engine.repair.embedding.output_layer import OutputLayer, States
from glitchprober.engine.repair.embedding.teachers import Teacher
from glitchprober.engine.repair.patch import leading_rows
from glitchprober.engine.steps import Steps
from glitchprober.profiles.probe import ProbeSpec

NO_PIECE = -1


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


def _states_in_copying(
    layer: OutputLayer, prompt: CopyPrompt, inputs: Tensor, answers: Tensor
) -> Tensor:
    """[tokens, positions, width]: where the answer begins, and after each id of `answers`."""
    tail = answers.new_tensor(prompt.probe.tail_ids).expand(len(inputs), -1)
    rows, following = prompt.head.start(len(inputs)), torch.cat([tail, answers], 1)
    return _states(layer, rows, inputs, following, answers.shape[1] + 1)


def copying_log_probabilities(
    layer: OutputLayer, prompt: CopyPrompt, teachers: list[Teacher], inputs: Tensor, outputs: Tensor
) -> Tensor:
    """[tokens]. As in a probe, the answer may be the token or its text without a leading space."""
    tokens = torch.tensor([[teacher.token] for teacher in teachers], device=inputs.device)
    unspaced = [torch.tensor(teacher.unspaced) for teacher in teachers]
    padded = pad_sequence(unspaced, batch_first=True, padding_value=NO_PIECE).to(tokens)
    pieces = padded.clamp(min=0)
    hidden = _states_in_copying(layer, prompt, inputs, pieces[:, :-1])
    own = layer.logits_with((hidden[:, 0] * outputs).sum(1, keepdim=True), tokens)
    logits = layer.logits(hidden)
    first = logits[:, 0].scatter(1, tokens, own)
    predicted = torch.cat([first[:, None], logits[:, 1:]], 1).log_softmax(2)
    whole = predicted[:, 0].gather(1, tokens)[:, 0]
    spelled = predicted.gather(2, pieces[..., None])[..., 0].masked_fill(padded == NO_PIECE, 0)
    return torch.where(pieces[:, 0] == tokens[:, 0], whole, whole.logaddexp(spelled.sum(1)))


def copying_states(layer: OutputLayer, prompts: list[CopyPrompt], inputs: Tensor) -> Steps[States]:
    """[tokens, prompts]"""
    found, no_answers = [], inputs.new_zeros(len(inputs), 0, dtype=torch.long)
    for prompt in prompts:
        with torch.no_grad():
            found.append(_states_in_copying(layer, prompt, inputs, no_answers))
        yield
    return layer.states(torch.cat(found, 1))


def _states(layer: OutputLayer, rows: Rows, inputs: Tensor, following: Tensor, last: int) -> Tensor:
    ids = torch.cat([following.new_zeros(len(following), 1), following], 1)
    with leading_rows(layer.model, inputs * layer.model.embedding_scale):
        return layer.hidden(rows, ids, last)
