"""A tiny model that repeats tokens, with a vocabulary of any size. Its layers cost almost nothing,
which lays bare all that grows with the vocabulary.

It is wired, not trained: the probes' own tokens attend to any other, and give out its embedding.
"""

import torch

from benchmarks.stand_in import make_tokenizer
from glitchprober.profiles.probe import CONFIRMATION_PROBES, MAIN_PROBES, SLOT, load_probe
from tests import tiny

SHAPE = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 64}
ASKS, IS_ASKED = 62, 63  # dimensions that mark the probes' tokens, and all others
STILL = 31  # the dimension of a head that rotary embeddings turn least
WEAK_SHARE, WEAK_NORM = 0.02, 0.3  # rows that are too short to be emitted


@torch.no_grad()
def make(folder, size):
    tokenizer = make_tokenizer(size)
    model = tiny.random_model(folder, tokenizer, rows=size, tie_word_embeddings=True, **SHAPE)
    specs = map(load_probe, MAIN_PROBES + CONFIRMATION_PROBES)
    parts = [part for spec in specs for part in (spec.template + spec.prefill).split(SLOT)]
    asks = torch.zeros(size)
    asks[[token for part in parts for token in tokenizer.encode(part)]] = 1

    rows = model.get_input_embeddings().weight
    rows[:, :ASKS] = torch.nn.functional.normalize(rows[:, :ASKS])
    rows[:, ASKS], rows[:, IS_ASKED] = asks, 1 - asks
    rows[torch.rand(size) < WEAK_SHARE] *= WEAK_NORM
    attention = model.model.layers[0].self_attn
    attention.q_proj.weight[STILL, ASKS] = attention.k_proj.weight[STILL, IS_ASKED] = 3
    attention.v_proj.weight.copy_(torch.diag((torch.arange(64) < ASKS).float()))
    attention.o_proj.weight.copy_(torch.eye(64))
    model.model.norm.weight.fill_(3)[ASKS:] = 0
    model.save_pretrained(folder)
