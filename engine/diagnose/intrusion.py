"""How much of the probability in ordinary text each token takes."""

import numpy as np
import torch
from torch import Tensor

from glitchprober.engine.model.forward import require_finite
from glitchprober.engine.model.language_model import LanguageModel, Tokenized
from glitchprober.engine.model.rows import Head
from glitchprober.engine.probes.prompts import encode_head, encode_tail
from glitchprober.engine.records.vocabulary import Floats
from glitchprober.engine.steps import Steps
from glitchprober.profiles.diagnosis import load_texts

PASSAGE_TOKENS = 56  # at most
FREQUENT_ABOVE = 1e-3  # a token that takes this much without belonging there intrudes
HIJACKS_ABOVE = 0.25  # " the" takes about 0.05
FOLLOWS_TEXT_ABOVE = 0.8  # of the passages' tokens that trail the right one; chance is 0.5


def probability_taken(model: LanguageModel) -> Steps[Floats | None]:
    """[vocabulary]: the mean probability, where each token competes only with those that the
    passages hold. So one intruder hides no other. None if the model cannot follow the text."""
    passages, head_ids = encoded_passages(model), encode_head(model, "\n")
    model.forward.check(head_ids, len(head_ids) + PASSAGE_TOKENS)
    head = model.forward.head(head_ids)
    rivals = sorted({token for ids in passages for token in ids})
    while True:
        taken, trailing = yield from _read_all(model, head, passages, rivals)
        fair = [token for token in rivals if taken[token] <= HIJACKS_ABOVE]
        if len(fair) in (0, len(rivals)):
            return taken if trailing > FOLLOWS_TEXT_ABOVE else None
        rivals = fair  # a word of the passages has taken over, and would hide the others


def encoded_passages(model: Tokenized) -> list[list[int]]:
    encoded = (encode_tail(model.tokenizer, text) for text in load_texts().passages)
    return [[token for token in ids if token < model.rows][:PASSAGE_TOKENS] for ids in encoded]


def _read_all(
    model: LanguageModel, head: Head, passages: list[list[int]], rivals: list[int]
) -> Steps[tuple[Floats, float]]:
    """Means over all positions: the probability taken, and the share of rivals that trail."""
    taken, trailing = np.zeros(model.rows, dtype=np.float32), 0.0
    for passage in passages:
        ids = (torch.tensor(tokens, device=model.device) for tokens in (passage, rivals))
        sums, behind = _read(head, *ids)
        taken += sums[: model.rows]
        trailing += behind
        yield
    positions = sum(len(passage) - 1 for passage in passages)
    taken /= positions
    return taken, trailing / positions


@torch.inference_mode()
def _read(head: Head, passage: Tensor, rivals: Tensor) -> tuple[Floats, float]:
    logits = head.start(1).run(passage[None, :-1], len(passage) - 1)[0].float()
    require_finite(logits.amax(-1))
    behind = logits[:, rivals] < logits.gather(1, passage[1:, None])
    taken = (logits - logits[:, rivals].logsumexp(1, keepdim=True)).sigmoid_()
    return taken.sum(0).cpu().numpy(), float(behind.float().mean(1).sum())
