"""Does a base model learn to end its turns, under LoRA with frozen embeddings?

    .venv/bin/python -m benchmarks.chat_markers

It is asked for the sentence that follows another, in ChatML, whose markers it has never seen.
"""

import os
import re
import tempfile
from itertools import pairwise

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import real_text
from benchmarks.commands import json_of

BASE, MARKERS = "HuggingFaceTB/SmolLM2-135M", [1, 2]
END = MARKERS[1]
STEPS, BATCH, RATE = 60, 4, 5e-4
PROMPTS, REPLY_TOKENS = 40, 80
PROMPT = "<|im_start|>user\nGo on for one sentence: {}<|im_end|>\n<|im_start|>assistant\n"


def examples():
    """One from each passage."""
    for passage in real_text.passages():
        sentences = re.split(r"(?<=[a-z]\.) (?=[A-Z])", passage)[1:-1]
        fit = [pair for pair in pairwise(sentences) if all(30 < len(s) < 130 for s in pair)]
        if fit:
            yield PROMPT.format(fit[0][0]), f"{fit[0][1]}<|im_end|>"


def fine_tune(model, tokenizer, pairs):
    torch.manual_seed(0)
    model = peft.get_peft_model(
        model, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    )
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], RATE)
    for step in range(STEPS):
        for prompt, answer in pairs[step * BATCH : (step + 1) * BATCH]:
            asked, answered = tokenizer.encode(prompt), tokenizer.encode(answer)
            ids = torch.tensor([asked + answered[:-1]])
            logits = model(ids, logits_to_keep=len(answered)).logits[0]
            torch.nn.functional.cross_entropy(logits, torch.tensor(answered)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.merge_and_unload()


def report(name, model, tokenizer, pairs):
    model = fine_tune(model, tokenizer, pairs[PROMPTS:])
    prompts = tokenizer([p for p, _ in pairs[:PROMPTS]], padding=True, return_tensors="pt")
    output = model.generate(
        **prompts, max_new_tokens=REPLY_TOKENS, eos_token_id=END, pad_token_id=0
    )
    replies = output[:, prompts["input_ids"].shape[1] :]
    print(f"{name}: {int((replies == END).any(1).sum())} of {PROMPTS} turns end")
    for reply in replies[:2]:
        print("   ", ascii(tokenizer.decode(reply[reply != 0])[:200]), flush=True)


def load(name):
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def main():
    tokenizer = AutoTokenizer.from_pretrained(BASE, padding_side="left", pad_token="<|endoftext|>")
    pairs = list(examples())
    with tempfile.TemporaryDirectory() as home:
        os.environ["GLITCHPROBER_HOME"] = home
        ids = ",".join(map(str, MARKERS))
        run = json_of("scan", BASE, "--ids", f"{ids},1000-1040")["run"]
        print(json_of("fix", run, "--ids", ids, "--save", f"{home}/fixed")["tokens"])
        report("fix", load(f"{home}/fixed"), tokenizer, pairs)
    report("no fix", load(BASE), tokenizer, pairs)
    model = load(BASE)
    rows = model.get_input_embeddings().weight.data
    rows[MARKERS] = rows.mean(0)
    report("the mean row", model, tokenizer, pairs)


if __name__ == "__main__":
    main()
