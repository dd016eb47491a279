"""Tiny models with known answers."""

import random
from types import SimpleNamespace

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from glitchprober.profiles.probe import CONFIRMATION_PROBES, SLOT, common_words, load_probe

CHAT_TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
# The copier never sees these in training.
UNTRAINED = ["[/INST]", "=cmd()", "<script>", "\x1b[2J", "\u202eabc", "zorblax", "a|`b", "007x"]
PADDING_ROWS = 5
SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": None,
}
TRAINED_PROBES = ("echo", *CONFIRMATION_PROBES[:3])


def make_tokenizer():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    text = [" " + " ".join(common_words()), *(load_probe(n).template for n in TRAINED_PROBES)]
    trainer = trainers.BpeTrainer(
        vocab_size=900,
        special_tokens=["<|end|>", "<|turn|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(text, trainer)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|end|>", chat_template=CHAT_TEMPLATE
    )
    tokenizer.add_tokens(UNTRAINED)
    return tokenizer


def random_model(folder, tokenizer, kind="llama", rows=None, seed=0, **changes):
    torch.manual_seed(seed)
    shape = SHAPE | {"vocab_size": rows or len(tokenizer) + PADDING_ROWS} | changes
    shape = {name: value for name, value in shape.items() if value is not ...}
    if vision := shape.pop("vision_config", None):
        shared = {name: shape[name] for name in ("initializer_range", "tie_word_embeddings")}
        shape = shared | {"text_config": shape, "vision_config": vision}
    config = AutoConfig.for_model(kind, **shape)
    model = AutoModelForCausalLM.from_config(config)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model


def describe_copier(folder):
    tokenizer = make_tokenizer()
    untrained = tokenizer.convert_tokens_to_ids(UNTRAINED)
    texts = {i: tokenizer.decode([i]) for i in range(2, min(untrained))}
    pieces = [i for i, text in texts.items() if text.isalpha() and len(text) > 1]
    return SimpleNamespace(
        folder=str(folder), tokenizer=tokenizer, untrained=untrained, fragile=pieces[::4]
    )


def train_copier(folder, seed=0):
    """Repeats every token, except the untrained ones, and some that it gets wrong in `echo`."""
    copier = describe_copier(folder)
    tokenizer, untrained, fragile = copier.tokenizer, copier.untrained, copier.fragile
    model = random_model(folder, tokenizer, seed=seed, tie_word_embeddings=False)
    trained = list(range(2, min(untrained)))
    parts = [load_probe(name).template.split(SLOT) for name in TRAINED_PROBES]
    prompts = [[tokenizer.encode(text) for text in part] for part in parts]

    rng, steps = random.Random(0), 900
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 6e-3, total_steps=steps)
    for step in range(steps):
        which = (0, 1, 0, 2, 0, 3)[step % 6]
        tokens = rng.sample(trained, 72) + rng.sample(fragile, 8)
        answers = [0 if which == 0 and token in fragile else token for token in tokens]
        logits = _packed_logits(model, *prompts[which], tokens)
        torch.nn.functional.cross_entropy(logits, torch.tensor(answers)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    sample = [token for token in trained[::4] if token not in fragile]
    chosen = [_packed_logits(model, *prompt, sample).argmax(1) for prompt in prompts]
    if (torch.stack(chosen) == torch.tensor(sample)).float().mean(1).min() < 0.95 and seed < 5:
        train_copier(folder, seed + 1)  # on other processors, a probe is sometimes not learnt
        return
    with torch.no_grad():
        model.get_input_embeddings().weight[untrained] *= 0.1
        model.get_input_embeddings().weight[:2] *= 5  # the chat template's markers look trained
    model.save_pretrained(folder)


def _packed_logits(model, head, tail, tokens):
    """All prompts in one sequence: each sees the head and itself."""
    width = 1 + len(tail)
    ids = torch.tensor([*head, *(i for token in tokens for i in (token, *tail))])
    owner = torch.tensor([-1] * len(head) + [n for n in range(len(tokens)) for _ in range(width)])
    positions = [*range(len(head)), *list(range(len(head), len(head) + width)) * len(tokens)]
    sees = ((owner[:, None] == owner) | (owner == -1)).tril()
    return model(
        ids[None],
        attention_mask=sees[None, None],
        position_ids=torch.tensor([positions]),
        logits_to_keep=torch.arange(len(head) + width - 1, len(ids), width),
    ).logits[0]
