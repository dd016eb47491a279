"""How much of the probability in ordinary text each token takes."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from glitchprober.engine.model.forward import require_finite
from glitchprober.engine.model.language_model import LanguageModel, Tokenized
from glitchprober.engine.model.rows import Head
from glitchprober.engine.probes.prompts import encode_head, encode_tail
from glitchprober.engine.records.vocabulary import Floats
from glitchprober.engine.steps import Steps
from glitchprober.profiles.diagnosis import load_texts

PASSAGE_TOKENS = 56  # at most
READ_TOGETHER = 3  # passages
FREQUENT_ABOVE = 1e-3  # a token that takes this much without belonging there intrudes
HIJACKS_ABOVE = 0.25  # " the" takes about 0.05
FOLLOWS_TEXT_ABOVE = 0.8  # of the passages' tokens that trail the right one; chance is 0.5


def probability_taken(model: LanguageModel) -> Steps[Floats | None]:
    """[vocabulary]: the mean probability, where each token competes only with those that the
    passages hold. So one intruder hides no other. None if the model cannot follow the text."""
    passages, head_ids = encoded_passages(model), encode_head(model, "\n")
    head = model.forward.plain_head(head_ids, len(head_ids) + PASSAGE_TOKENS)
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
    rival_ids = torch.tensor(rivals, device=model.device)
    for start in range(0, len(passages), READ_TOGETHER):
        some = passages[start : start + READ_TOGETHER]
        ids = [torch.tensor(passage, device=model.device) for passage in some]
        for sums, behind in _read(head, ids, rival_ids):
            taken += sums[: model.rows]
            trailing += behind
        yield
    positions = sum(len(passage) - 1 for passage in passages)
    taken /= positions
    return taken, trailing / positions


@torch.inference_mode()
def _read(head: Head, passages: list[Tensor], rivals: Tensor) -> list[tuple[Floats, float]]:
    given = pad_sequence([passage[:-1] for passage in passages], True, int(rivals[0]))
    rows = zip(head.start(len(given)).run(given, given.shape[1]), passages, strict=True)
    return [_sums(logits[: len(ids) - 1].float(), ids, rivals) for logits, ids in rows]


def _sums(logits: Tensor, passage: Tensor, rivals: Tensor) -> tuple[Floats, float]:
    require_finite(logits.amax(-1))
    behind = logits[:, rivals] < logits.gather(1, passage[1:, None])
    taken = (logits - logits[:, rivals].logsumexp(1, keepdim=True)).sigmoid_()
    return taken.sum(0).cpu().numpy(), float(behind.float().mean(1).sum())
