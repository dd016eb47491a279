"""The one gate: measures a token's rows where training never looked, and decides."""

import torch
from torch import Tensor

from glitchprober.engine.diagnose.intrusion import FREQUENT_ABOVE, HIJACKS_ABOVE
from glitchprober.engine.repair.embedding.contexts import Contexts
from glitchprober.engine.repair.embedding.output_layer import OutputLayer
from glitchprober.engine.repair.embedding.student import (
    copying_log_probabilities,
    states_in_contexts,
)
from glitchprober.engine.repair.embedding.teachers import Teacher
from glitchprober.engine.repair.embedding.training_data import TrainingData
from glitchprober.engine.runs.scorecards import Measures, TokenScore
from glitchprober.engine.steps import Steps

DRIFT_LIMIT = 0.05  # nats by which a token may differ from a teacher that it equalled
NON_FINITE = Measures(distance=torch.inf, copied=0, intrusion=torch.inf)


def measure(
    data: TrainingData,
    held_out: list[Contexts],
    teachers: list[Teacher],
    inputs: Tensor,
    outputs: Tensor,
) -> Steps[list[Measures]]:
    """`held_out` is empty for tokens that keep their input rows, and so equal their teachers."""
    layer = data.layer
    distances = _distances(layer, held_out, inputs)
    copied = torch.zeros_like(distances)
    for prompt in data.checks:
        with torch.no_grad():
            found = copying_log_probabilities(layer, prompt, teachers, inputs, outputs)
        copied += found.exp() / len(data.checks)
        yield
    tokens = torch.tensor([teacher.token for teacher in teachers], device=inputs.device)
    ordinary = data.passages.states(held_out=True)
    intrusions = layer.log_odds(tokens, outputs, ordinary).sigmoid().mean(1)
    table = torch.stack([distances, copied, intrusions], 1).tolist()
    return [Measures(distance=row[0], copied=row[1], intrusion=row[2]) for row in table]


def refusal(score: TokenScore, is_broken: bool) -> str | None:
    """Why the token is better left alone. Each test is worded so that NaN fails it."""
    before, after = score.before or NON_FINITE, score.after
    if not after.distance <= max(before.distance, DRIFT_LIMIT):
        return f"harm: the text after it would be {after.distance:.3f} nats from its teacher's"
    # A reference's row, or a working token's, may be that of a word that belongs everywhere.
    limit = FREQUENT_ABOVE if is_broken and score.teacher != "reference" else HIJACKS_ABOVE
    if not after.intrusion <= limit and after.intrusion != before.intrusion:
        return f"intrusion: it would take {after.intrusion:.2%} of the probability in ordinary text"
    is_closer = after.distance < before.distance
    if is_closer or after.copied > before.copied or before.intrusion > limit >= after.intrusion:
        return None
    return "no gain: it is neither read nor written better than before"


def _distances(layer: OutputLayer, contexts: list[Contexts], inputs: Tensor) -> Tensor:
    """[tokens]: the KL divergence of the predictions after each from its teacher's, in nats a
    position. Each shape of context counts alike."""
    sums, shapes = inputs.new_zeros(len(inputs)), inputs.new_zeros(len(inputs))
    for shape in contexts:
        with torch.no_grad():
            hidden = states_in_contexts(layer, shape, inputs)
        size = max(1, layer.states_per_pass // hidden.shape[1])
        parts = zip(hidden.split(size), shape.teacher.hidden.split(size), strict=True)
        divergences = torch.cat([_divergences(layer, *part).mean(1) for part in parts])
        owners = shape.owners.to(inputs.device)
        counts = owners.bincount(minlength=len(inputs))
        sums.index_add_(0, owners, divergences / counts[owners])
        shapes += counts > 0
    return sums / shapes.clamp(min=1)


def _divergences(layer: OutputLayer, hidden: Tensor, teacher: Tensor) -> Tensor:
    taught, predicted = (layer.logits(states).log_softmax(-1) for states in (teacher, hidden))
    terms = taught.exp() * (taught - predicted)
    return terms.masked_fill(taught.isneginf(), 0).sum(-1)
