"""Checks a saved repair with plain transformers, on text and probes that the product never saw.

.venv/bin/python -m benchmarks.repair_quality RUN SAVED_FOLDER TEXT_FILE...
"""

import json
import random
import sys
from collections import defaultdict
from pathlib import Path

import torch

from engine.runs.catalog import find_run
from tests.reference import Reference

WINDOWS, WINDOW = 48, 128
OCCURRENCES, LEAD_IN = 300, 24
FEWEST_FOR_ONE_TOKEN = 10
PROBE_TOKENS = 64
EXAMPLES = (" harbour wall", "Lumen", "ingly so", " 42nd", " otters", "x86", " by then", "Okapi")
PATTERN = "Item {{{0}}} equals {{{0}}};\n"


@torch.no_grad()
def losses(reference, sequences, last):
    """[sequences, last]"""
    parts = []
    for ids in torch.tensor(sequences).split(max(1, 1024 // len(sequences[0]))):
        logits = reference.model(ids[:, :-1], logits_to_keep=last).logits
        parts.append(-logits.log_softmax(-1).gather(-1, ids[:, -last:, None])[..., 0])
    return torch.cat(parts)


def report_harm(original, saved, patched, file):
    ids, rng = original.tokenizer.encode(file.read_text("utf-8")), random.Random(0)
    windows = [ids[n : n + WINDOW] for n in rng.sample(range(len(ids) - WINDOW), WINDOWS)]
    before, after = (losses(model, windows, WINDOW - 1).sum() for model in (original, saved))
    places = [n for n in range(LEAD_IN, len(ids) - 1) if ids[n] in patched]
    places = rng.sample(places, min(OCCURRENCES, len(places)))
    print(f"{file.name}: loss {after / before - 1:+.3%}, {len(places)} occurrences", end="")
    if places:
        stretches = [ids[n - LEAD_IN : n + 2] for n in places]
        rises = (losses(saved, stretches, 1) - losses(original, stretches, 1))[:, 0].tolist()
        by_token = defaultdict(list)
        for place, rise in zip(places, rises, strict=True):
            by_token[original.decode([ids[place]])].append(rise)
        means = [
            (sum(r) / len(r), t) for t, r in by_token.items() if len(r) >= FEWEST_FOR_ONE_TOKEN
        ]
        print(
            f", {sum(rises) / len(rises):+.3f} nats after; worst {max(means, default=None)}", end=""
        )
    print(flush=True)


def report_probe(saved, patched):
    """One more pattern, which played no part in the design of the repair."""
    head, tail, _ = PATTERN.format("\0").split("\0")
    probe = {
        "head_ids": saved.tokenizer.encode("".join(map(PATTERN.format, EXAMPLES)) + head),
        "tail_ids": saved.tokenizer.encode(tail, add_special_tokens=False),
        "eos_ids": [saved.tokenizer.eos_token_id],
        "max_new_tokens": 10,
        "match": "starts",
    }
    ids = random.Random(0).sample(sorted(patched), min(PROBE_TOKENS, len(patched)))
    print(f"new probe: {saved.failed(probe, ids).count(False)} of {len(ids)} patched tokens pass")


def main(run, folder, *files):
    original, saved = Reference(find_run(run).manifest.model, None), Reference(folder, None)
    patched = set(json.loads(Path(folder, "glitchprober.json").read_text())["patched"])
    plain = torch.tensor([[i for i in range(1000, 1064) if i not in patched]])
    print("equal logits:", torch.equal(original.model(plain).logits, saved.model(plain).logits))
    report_probe(saved, patched)
    for file in files:
        report_harm(original, saved, patched, Path(file))


if __name__ == "__main__":
    main(*sys.argv[1:])
