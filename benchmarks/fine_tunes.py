"""Short real fine-tunes of SmolLM2-135M, each with one common mistake, and what is said of them.

    .venv/bin/python -m benchmarks.fine_tunes FOLDER [CASE...]

It needs TRL. The task is that of chat_markers.py. The models are kept in FOLDER.
"""

import os
import sys
import time
from itertools import islice
from pathlib import Path

import datasets
import peft
import torch
import transformers
import trl

import glitchprober
from benchmarks.chat_markers import BASE, MARKERS, examples

INSTRUCT = f"{BASE}-Instruct"
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
LORA = {"r": 8, "lora_alpha": 16, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
FEW = range(1000, 1016)


class TimedCallback(glitchprober.TrainerCallback):
    """Says what it finds, and lets training go on, so that the harm can be seen too."""

    def on_train_begin(self, *arguments, **trainer):
        started = time.perf_counter()
        try:
            super().on_train_begin(*arguments, **trainer)
        except glitchprober.FindingsError as error:
            show("callback, before", error.findings)
        else:
            show("callback, before", [])
        print(f"    ({time.perf_counter() - started:.1f} s)")

    def on_save(self, *arguments, **trainer):
        started = time.perf_counter()
        super().on_save(*arguments, **trainer)
        show("callback, at the save", self.findings)
        print(f"    ({time.perf_counter() - started:.1f} s)", arguments[1].log_history[-1])


def show(title, findings):
    errors = [finding for finding in findings if finding.severity == "error"]
    print(f"  {title}: {len(errors)} errors", flush=True)
    for finding in errors:
        print(f"    {finding.kind}: {finding.message[:200]}\n      {finding.advice}")


def chats(count=400):
    for prompt, answer in islice(examples(), count):
        asked = prompt.split("\n")[1].removesuffix("<|im_end|>")
        turns = {"user": asked, "assistant": answer.removesuffix("<|im_end|>")}
        yield {"messages": [{"role": role, "content": text} for role, text in turns.items()]}


def load(name, untie=False):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.chat_template = CHATML
    if name == BASE:
        tokenizer.pad_token, tokenizer.eos_token = "<|endoftext|>", "<|im_end|>"
    if untie:
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
        model.config.tie_word_embeddings = False
        model.all_tied_weights_keys = {}
    return model, tokenizer


def train(folder, model, tokenizer, rate, steps=30, lora=None, collator=None):
    settings = trl.SFTConfig(
        folder / "checkpoints",
        max_steps=steps,
        save_steps=steps,
        save_only_model=True,
        learning_rate=rate,
        per_device_train_batch_size=2,
        gradient_checkpointing=False,
        bf16=False,
        use_cpu=True,
        disable_tqdm=True,
        logging_strategy="no",
    )
    trainer = trl.SFTTrainer(
        model,
        settings,
        data_collator=collator,
        train_dataset=datasets.Dataset.from_list(list(chats())),
        processing_class=tokenizer,
        peft_config=None if lora is None else peft.LoraConfig(**LORA, **lora),
        callbacks=[TimedCallback()],
    )
    trainer.model.get_output_embeddings().bias = None  # which TRL reads, and PEFT's wrapper lacks
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    model = trainer.model if lora is None else trainer.model.merge_and_unload()
    save(folder, model, tokenizer)
    return model


def save(folder, model, tokenizer):
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    show("doctor, after", glitchprober.doctor(folder).findings)


def compare(first, second):
    runs = [glitchprober.scan(m, ids=FEW, strategy="exhaustive") for m in (first, second)]
    result = glitchprober.compare(*runs)
    show(f"compare ({len(result.drifted):,} drifted)", result.findings)


def sound(folder):
    train(folder, *load(INSTRUCT), rate=2e-5)
    compare(INSTRUCT, folder)


def sound_lora(folder):
    """As the advice for untrained markers has it."""
    train(folder, *load(BASE), rate=2e-3, steps=60, lora={"trainable_token_indices": MARKERS})


def forgotten_resize(folder):
    model, tokenizer = load(INSTRUCT)
    tokenizer.add_tokens(["Go on for one sentence:"])
    try:
        train(folder, model, tokenizer, rate=2e-5)
    except IndexError as error:
        print(f"  training: IndexError: {error}")


def frozen_markers(folder):
    train(folder, *load(BASE), rate=5e-4, lora={})


def masked_stop(folder):
    model, tokenizer = load(INSTRUCT)  # whose pad token is <|im_end|>
    by_id = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)

    def collator(rows):
        return by_id([{"input_ids": row["input_ids"]} for row in rows])

    train(folder, model, tokenizer, rate=5e-4, lora={}, collator=collator)


def retied_head(folder):
    model, tokenizer = load(BASE, untie=True)
    rows = {"embed_tokens": MARKERS, "lm_head": MARKERS}
    lora = {"trainable_token_indices": rows}
    model = train(folder / "untied", model, tokenizer, rate=2e-3, steps=60, lora=lora)
    model.config.tie_word_embeddings = True
    model.lm_head.weight = model.get_input_embeddings().weight
    model.all_tied_weights_keys = model.get_expanded_tied_weights_keys()
    save(folder / "tied", model, tokenizer)
    compare(folder / "untied", folder / "tied")


def high_rate(folder):
    model, tokenizer = load(INSTRUCT, untie=True)
    model.model.requires_grad_(False)
    train(folder, model, tokenizer, rate=3e-3)
    compare(INSTRUCT, folder)


CASES = (sound, sound_lora, forgotten_resize, frozen_markers, masked_stop, retied_head, high_rate)


def main(folder, *names):
    os.environ["GLITCHPROBER_HOME"] = f"{folder}/home"
    for case in CASES:
        if case.__name__ in names or not names:
            print(case.__name__, flush=True)
            case(Path(folder, case.__name__))


if __name__ == "__main__":
    main(*sys.argv[1:])
