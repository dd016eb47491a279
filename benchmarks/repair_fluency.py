"""How text goes on after each really broken token, beside how it goes on after its spelling.

    .venv/bin/python -m benchmarks.repair_fluency RUN SAVED_FOLDER

The token takes the place of a name in real sentences. The figure is the rise in the loss of what
follows, in nats a token, over that of the original model reading the spelling.
"""

import json
import re
import sys
from pathlib import Path

import numpy as np
import torch

from benchmarks import real_text
from glitchprober.engine.commands.run_lookup import find_run
from glitchprober.engine.runs.fixes import Fix
from tests.reference import Reference

SENTENCES, BEFORE = 24, 16
NEAR, FAR = 4, 32  # positions after the token
LIMIT = 0.1


def around_names(tokenizer):
    """The ids before and after a name, from each of the first passages that has one."""
    pairs = []
    for passage in real_text.passages():
        if name := re.search(r"(?<=[a-z]) [A-Z][a-z]+(?= [a-z])", passage[150:]):
            texts = passage[: 150 + name.start()], passage[150 + name.end() :]
            before, after = map(tokenizer.encode, texts)
            if len(after) >= FAR and name[0] not in texts[1][:300]:
                pairs.append((before[-BEFORE:], after[:FAR]))
        if len(pairs) == SENTENCES:
            break
    return tuple(map(torch.tensor, zip(*pairs, strict=True)))


@torch.no_grad()
def losses(reference, before, ids, after):
    """Near and far."""
    text = torch.cat([before, torch.tensor(ids).expand(SENTENCES, -1), after[:, :-1]], 1)
    logits = reference.model(text, logits_to_keep=FAR).logits
    by_position = -logits.log_softmax(-1).gather(-1, after[..., None]).mean(0)
    return np.array([float(by_position[:NEAR].mean()), float(by_position[NEAR:].mean())])


def main(name, folder):
    run, note = find_run(name), json.loads(Path(folder, "glitchprober.json").read_text())
    original, saved = Reference(run.manifest.model, None), Reference(folder, None)
    before, after = around_names(original.tokenizer)
    spelled = {score["id"] for score in note["tokens"] if score["teacher"] == "spelling"}
    repairs = [r for r in Fix(run, note["fix"]).read_repairs("settled") if r.id in spelled]
    print("left alone:", *(f"{e['id']} ({e['reason'][:10]})" for e in note["left_alone"]))
    print("before: near, far; after: near, far")
    table = []
    for repair in repairs:
        teacher = losses(original, before, repair.spelling, after)
        rises = (losses(model, before, [repair.id], after) - teacher for model in (original, saved))
        table.append(np.concatenate(list(rises)))
        print(
            *(f"{nats:6.3f}" for nats in table[-1]), repr(original.decode([repair.id])), flush=True
        )
    print(*(f"{nats:6.3f}" for nats in np.mean(table, 0)), f"mean of {len(table)}")
    print(*(f"{count:6}" for count in (np.array(table) <= LIMIT).sum(0)), f"within {LIMIT}")


if __name__ == "__main__":
    main(*sys.argv[1:])
