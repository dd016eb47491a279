"""How text goes on after each really broken token, beside how it goes on after its spelling.

    .venv/bin/python -m benchmarks.repair_fluency RUN SAVED_FOLDER

The original model reads real text and the spelling, and samples what follows. The figure is the
expected rise in the loss of that text when a model reads the token instead: their KL divergence.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch

from benchmarks import real_text
from engine.runs.catalog import find_run
from engine.runs.fixes import Fix
from tests.reference import Reference

OPENINGS, OPENING_TOKENS = 8, 16
NEAR, FAR = 4, 32  # positions after the token
LIMIT = 0.1


def predictions(reference, openings, ids, following):
    text = torch.cat([openings, torch.tensor(ids).expand(OPENINGS, -1), following[:, :-1]], 1)
    return reference.model(text, logits_to_keep=FAR).logits.log_softmax(-1)


@torch.no_grad()
def divergences(original, saved, openings, repair):
    """Near and far, before the repair and after it."""
    prompts = torch.cat([openings, torch.tensor(repair.spelling).expand(OPENINGS, -1)], 1)
    following = original.model.generate(
        prompts, attention_mask=torch.ones_like(prompts), do_sample=True, max_new_tokens=FAR
    )[:, prompts.shape[1] :]
    teacher, found = predictions(original, openings, repair.spelling, following), []
    for reference in (original, saved):
        student = predictions(reference, openings, [repair.id], following)
        by_position = (teacher.exp() * (teacher - student)).sum(-1).mean(0)
        found += [float(by_position[:NEAR].mean()), float(by_position[NEAR:].mean())]
    return found


def main(name, folder):
    torch.manual_seed(0)
    run, note = find_run(name), json.loads(Path(folder, "glitchprober.json").read_text())
    original, saved = Reference(run.manifest.model, None), Reference(folder, None)
    encoded = original.tokenizer(real_text.passages()[:OPENINGS])["input_ids"]
    openings = torch.tensor([ids[:OPENING_TOKENS] for ids in encoded])
    spelled = {score["id"] for score in note["tokens"] if score["teacher"] == "spelling"}
    repairs = [r for r in Fix(run, note["fix"]).read_repairs("settled") if r.id in spelled]
    print("left alone:", *(f"{e['id']} ({e['reason'][:10]})" for e in note["left_alone"]))
    print("before: near, far; after: near, far")
    table = []
    for repair in repairs:
        table.append(divergences(original, saved, openings, repair))
        print(
            *(f"{nats:6.3f}" for nats in table[-1]), repr(original.decode([repair.id])), flush=True
        )
    print(*(f"{nats:6.3f}" for nats in np.mean(table, 0)), f"mean of {len(table)}")
    print(*(f"{count:6}" for count in (np.array(table) <= LIMIT).sum(0)), f"within {LIMIT}")


if __name__ == "__main__":
    main(*sys.argv[1:])
