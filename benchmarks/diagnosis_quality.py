"""How many planted faults a scan finds, and how many with the right cause.

    .venv/bin/python -m benchmarks.diagnosis_quality MODEL[:untied]... [--seeds 100 101]

The right cause follows from the side that was damaged. It is `intrusive` where plain transformers
shows that a damaged output row takes probability in real text. Bystanders are healthy tokens that
are scanned too: as many at random as there are faults, and each token whose row was copied.
"""

import argparse
import os
import tempfile
from collections import defaultdict

import orjson
import torch

from benchmarks.commands import measure
from benchmarks.planted import Planter, all_faults

CAUSES = {"input": "unreadable", "output": "unspeakable", "both": "untrained"}
WINDOWS, WINDOW_TOKENS = 16, 64
INTRUSIVE_ABOVE = 1e-3  # mean probability, against the undamaged tokens


def right_causes(planter):
    ids = list(planter.faults)
    clean = [token for token in planter.stream[: 2 * WINDOWS * WINDOW_TOKENS] if token not in ids]
    windows = torch.tensor(clean[: WINDOWS * WINDOW_TOKENS]).view(WINDOWS, WINDOW_TOKENS)
    logits = planter.model(windows).logits.flatten(0, 1)
    others = logits.index_fill(1, torch.tensor(ids), -torch.inf).logsumexp(1, keepdim=True)
    taken = (logits[:, ids] - others).sigmoid().mean(0).tolist()
    causes = {}
    for (token, fault), share in zip(planter.faults.items(), taken, strict=True):
        intrudes = fault.side != "input" and share > INTRUSIVE_ABOVE
        causes[token] = "intrusive" if intrudes else CAUSES[fault.side]
    return causes


def scanned_causes(folder, ids):
    listed = ",".join(map(str, ids))
    run = orjson.loads(measure("scan", folder, "--ids", listed, "--json").out)["run"]
    rows = measure("export", run, "--format", "jsonl").out.splitlines()
    return {token: orjson.loads(rows[token])["cause"] for token in ids}


def report(name, seeds, each, verbose):
    found, right, accused = defaultdict(list), defaultdict(list), []
    bystander_count = 0
    for seed in seeds:
        planter = Planter(name.removesuffix(":untied"), seed, untie=name.endswith(":untied"))
        planter.plant(all_faults(planter.tied) * each)
        copied = [planter.originals[t] for t, f in planter.faults.items() if f.damage == "copy"]
        bystanders = {*planter.healthy_tokens(len(planter.faults)), *copied}
        with tempfile.TemporaryDirectory() as folder:
            os.environ["GLITCHPROBER_HOME"] = f"{folder}/home"
            planter.save(f"{folder}/model")
            causes = scanned_causes(f"{folder}/model", [*planter.faults, *bystanders])
        accused += [planter.tokenizer.decode([token]) for token in bystanders if causes[token]]
        bystander_count += len(bystanders)
        for token, expected in right_causes(planter).items():
            fault = planter.faults[token]
            group = "whole" if fault.share == 1 else f"{fault.share:.0%} to {fault.damage}"
            found[group].append(causes[token] is not None)
            right[group].append(causes[token] == expected)
            if verbose and fault.share == 1 and causes[token] != expected:
                text = planter.tokenizer.decode([token])
                print(f"  {text!r}, {fault}: {causes[token]}, not {expected}")
    print(f"{name}: {len(accused)} of {bystander_count} bystanders accused {accused or ''}")
    for group, flags in found.items():
        print(f"  {group:<14} found {sum(flags)}, right cause {sum(right[group])}, of {len(flags)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("models", nargs="+")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--each", type=int, default=6, help="tokens for each kind of fault")
    parser.add_argument("--verbose", action="store_true", help="list the mistakes")
    options = parser.parse_args()
    for model in options.models:
        report(model, options.seeds, options.each, options.verbose)
