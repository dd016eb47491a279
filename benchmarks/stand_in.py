"""Stand-ins for large models, made without a download: random weights that replay a real scan.

Random weights fail every token at once, which would be too cheap. So after each real forward pass,
one logit is raised, and replies pass, fail and go on as often as SmolLM2-135M-Instruct's did.
"""

import gc
import random
from dataclasses import dataclass
from pathlib import Path

import orjson
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from glitchprober.engine.model.forward import Forward
from glitchprober.engine.model.kernels.onednn import lay_out_weights
from glitchprober.engine.model.language_model import LanguageModel
from glitchprober.engine.probes.prompts import compile_probe
from glitchprober.engine.repair.real_text import real_texts
from glitchprober.profiles.probe import common_words, load_probe

FIELDS = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers")
HEADS = ("num_attention_heads", "num_key_value_heads", "head_dim")
SHAPES = {
    "llama-7b": ("llama", 32_000, 4096, 11008, 32, 32, 32, 128),
    "gemma-2b": ("gemma", 256_000, 2048, 16384, 18, 8, 1, 256),
    "gemma-2b-25k": ("gemma", 25_600, 2048, 16384, 18, 8, 1, 256),
    "qwen-7b": ("qwen2", 151_936, 4096, 11008, 32, 32, 32, 128),
    "tiny": ("llama", 32_000, 64, 96, 4, 4, 2, 16),
    "tiny-256k": ("llama", 256_000, 64, 96, 4, 4, 2, 16),
}
# Tokens that passed and that failed, by the length of the reply that decided it. Each confirmation
# probe saw those that had failed all before it. Lengths are those of the replies encoded again.
SMOLLM2_REPLIES = {
    "echo": ([47193, 202, 39, 2], [968, 227, 39, 0]),
    "copy": ([488, 37, 11, 0], [552, 100, 19, 27]),
    "arrow": ([46, 5, 0, 0], [546, 78, 22, 1]),
    "tags": ([67, 0, 1, 0], [465, 112, 2, 0]),
}


def make_tokenizer(size):
    """Byte-level BPE from Python's own source, filled up with merges of random pieces."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    texts = [piece for pieces in real_texts("contexts").values() for piece in pieces]
    # As in real tokenizers, the tail of `echo` is two tokens.
    prompts = [load_probe(name).template.replace("]:[", "]: [") for name in SMOLLM2_REPLIES]
    texts += [" " + " ".join(common_words()), *prompts] * 3
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=["<|end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(texts, trainer)
    trained, rng = orjson.loads(backend.to_str())["model"], random.Random(0)
    vocabulary, merges = trained["vocab"], list(map(tuple, trained["merges"]))
    pieces = [piece for piece in vocabulary if piece.isascii() and piece.isalpha()][:3000]
    while len(vocabulary) < size:
        pair = rng.choice(pieces), rng.choice(pieces)
        if vocabulary.setdefault("".join(pair), count := len(vocabulary)) == count:
            merges.append(pair)
    backend.model = models.BPE(vocabulary, merges)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|end|>")


def make_module(shape, device, attention):
    kind, *sizes = SHAPES[shape]
    fields = dict(zip(FIELDS + HEADS, sizes, strict=True))
    config = AutoConfig.for_model(kind, **fields, bos_token_id=0, eos_token_id=0, pad_token_id=None)
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    torch.manual_seed(0)
    with device:
        module = AutoModelForCausalLM.from_config(
            config, dtype=dtype, attn_implementation=attention
        )
    return module.eval()


def make_model(shape, device):
    module, tokenizer = make_module(shape, device, "eager"), make_tokenizer(SHAPES[shape][1])
    lay_out_weights(module.requires_grad_(False))
    gc.freeze()  # as loading does
    forward, dtype = ReplayingForward(module, False), str(module.dtype).removeprefix("torch.")
    model = LanguageModel(module, tokenizer, dtype, module.dtype, Path(), None, forward)
    forward.write_scripts(model)
    return model


class ReplayingForward(Forward):
    def write_scripts(self, model):
        """For each probe, [vocabulary, steps]: blanks, then the token itself or a wrong one."""
        [blank], [wrong] = (model.tokenizer.encode(text) for text in (" ", "\x01"))
        tokens, rng = torch.arange(model.rows), torch.Generator().manual_seed(0)
        self.scripts, failing = {}, torch.ones(model.rows, dtype=torch.bool)
        for name, (passed, failed) in SMOLLM2_REPLIES.items():
            odds = torch.tensor(passed + failed, dtype=torch.float)
            draws = odds.multinomial(model.rows, replacement=True, generator=rng) * failing
            failing = draws >= len(passed)
            last = torch.where(failing, wrong, tokens)[:, None]
            script = torch.where(torch.arange(10) < draws[:, None] % len(passed), blank, last)
            head_ids = compile_probe(load_probe(name), model).head_ids
            self.scripts[tuple(head_ids)] = script.to(model.device)

    def head(self, ids):
        return self._replaying(super().head(ids), ids)

    def plain_head(self, ids, longest):
        return self._replaying(super().plain_head(ids, longest), ids)

    def _replaying(self, head, ids):
        script = self.scripts.get(tuple(ids))
        return head if script is None else ReplayingHead(head, script)


class ReplayingHead:
    def __init__(self, head, script):
        self.start = lambda count: ReplayingRows(head.start(count), script)
        self.cache_bytes = head.cache_bytes


@dataclass
class ReplayingRows:
    rows: object
    script: torch.Tensor
    ahead: torch.Tensor | None = None  # [rows, steps]: what is left of each row's script

    def advance(self, ids):
        ahead = self.script[ids[:, 0]] if self.ahead is None else self.ahead
        self.ahead = ahead.roll(-1, 1)
        return self.rows.advance(ids).scatter_(1, ahead[:, :1], 50)

    def run(self, ids, last):
        return self.advance(ids)[:, None].repeat(1, last, 1)

    def keep(self, order):
        self.rows.keep(order)
        self.ahead = self.ahead[order]

    @classmethod
    def join(cls, parts, room):
        [rows] = parts[0].rows.join([part.rows for part in parts], room)
        return [cls(rows, parts[0].script, torch.cat([part.ahead for part in parts]))]
