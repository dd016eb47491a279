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
OCCURRENCES, LEAD_IN = 300, 64
FEWEST_FOR_ONE_TOKEN, ONE_TOKEN_LIMIT = 10, 0.15
FIRST_LOOK, SUSPECT, CLOSE_LOOK = 12, 0.06, 64  # occurrences; a mean that calls for more of them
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

    def rises(places, most):
        """Of the loss on the token after each of at most that many places."""
        stretches = [ids[n - LEAD_IN : n + 2] for n in rng.sample(places, min(most, len(places)))]
        return (losses(saved, stretches, 1) - losses(original, stretches, 1))[:, 0]

    windows = [ids[n : n + WINDOW] for n in rng.sample(range(len(ids) - WINDOW), WINDOWS)]
    before, after = (losses(model, windows, WINDOW - 1).sum() for model in (original, saved))
    print(f"{file.name}: loss {after / before - 1:+.3%}", flush=True)
    places = [n for n in range(LEAD_IN, len(ids) - 1) if ids[n] in patched]
    if places:
        print(f"  after a patched token: {described(rises(places, OCCURRENCES))}", flush=True)

    by_token, found = defaultdict(list), {}
    for place in places:
        by_token[ids[place]].append(place)
    for token, own in by_token.items():
        if len(own) >= FEWEST_FOR_ONE_TOKEN:
            found[token] = rises(own, FIRST_LOOK)
            if len(own) > FIRST_LOOK and found[token].mean() > SUSPECT:
                found[token] = rises(own, CLOSE_LOOK)
    worst = sorted(found, key=lambda token: -found[token].mean())
    over = sum(bool(found[token].mean() > ONE_TOKEN_LIMIT) for token in worst)
    print(f"  {over} of {len(worst)} tokens over {ONE_TOKEN_LIMIT}")
    for token in worst[: over + 2]:
        print(f"    {original.decode([token])!r}: {described(found[token])}", flush=True)


def described(rises):
    return f"{rises.mean():+.3f} ± {rises.std() / len(rises) ** 0.5:.3f} nats, of {len(rises)}"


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
