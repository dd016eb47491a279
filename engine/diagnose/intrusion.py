"""How much of the probability in ordinary text each token takes."""

import numpy as np
import torch
from torch import Tensor

from engine.model.forward import require_finite
from engine.model.loading import LanguageModel
from engine.model.prompts import encode_head, encode_tail
from engine.model.rows import Head
from engine.steps import Steps
from engine.vocabulary import Floats
from profiles.diagnosis import load_texts

PASSAGE_TOKENS = 56  # at most
FREQUENT_ABOVE = 1e-3  # a token that takes this much without belonging there intrudes
HIJACKS_ABOVE = 0.25  # " the" takes about 0.05
FOLLOWS_TEXT_ABOVE = 0.8  # of the passages' tokens that trail the right one; chance is 0.5


def probability_taken(model: LanguageModel) -> Steps[Floats | None]:
    """[vocabulary]: the mean probability, where each token competes only with those that the
    passages hold. So one intruder hides no other. None if the model cannot follow the text."""
    encoded = (encode_tail(model.tokenizer, text) for text in load_texts().passages)
    passages = [[t for t in ids if t < model.rows][:PASSAGE_TOKENS] for ids in encoded]
    rivals = torch.tensor(sorted({token for ids in passages for token in ids}), device=model.device)
    head_ids = encode_head(model, "\n")
    model.forward.check(head_ids, len(head_ids) + PASSAGE_TOKENS)
    head = model.forward.head(head_ids)
    taken, trailing = np.zeros(model.rows, dtype=np.float32), 0.0
    for passage in passages:
        sums, behind = _read(head, torch.tensor(passage, device=model.device), rivals)
        taken += sums[: model.rows]
        trailing += behind
        yield
    positions = sum(len(passage) - 1 for passage in passages)
    taken /= positions
    return taken if trailing / positions > FOLLOWS_TEXT_ABOVE else None


@torch.inference_mode()
def _read(head: Head, passage: Tensor, rivals: Tensor) -> tuple[Floats, float]:
    logits = head.start(1).run(passage[None, :-1], len(passage) - 1)[0].float()
    require_finite(logits.amax(-1))
    behind = logits[:, rivals] < logits.gather(1, passage[1:, None])
    taken = (logits - logits[:, rivals].logsumexp(1, keepdim=True)).sigmoid_()
    return taken.sum(0).cpu().numpy(), float(behind.float().mean(1).sum())
