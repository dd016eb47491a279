"""Plants faults, repairs them, and scores the saved model and its peers on real text.

    .venv/bin/python -m benchmarks.repair_quality MODEL [--seed 102] [--count 12]

"Won back" is the share of the rise in loss that a repair removes (see lost_loss.py).
"""

import argparse
import copy
import os
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import real_text, token_distillation
from benchmarks.commands import json_of
from benchmarks.lost_loss import LostLoss
from benchmarks.planted import Fault, Planter
from glitchprober.engine.runs.fixes import finished_fixes
from glitchprober.engine.runs.folder import Run
from tests.reference import Reference

FAULTS = {
    "wiped": Fault("both", "mean"),
    "added": Fault("both", "mean", is_added=True),
    "output": Fault("output", "mean"),
}
COLUMNS = (("wiped", "input"), ("added", "input"), ("wiped", "output"), ("output", "output"))
EXAMPLES = (" harbour wall", "Lumen", "ingly so", " 42nd", " otters", "x86", " by then", "Okapi")
PATTERN = "Item {{{0}}} equals {{{0}}};\n"


class PlantedModel:
    """A damaged model, its scan, and what each token's rows cost."""

    def __init__(self, name, seed, count, folder):
        self.planter = planter = Planter(name, seed, untie=True)
        planter.passages = [planter.tokenizer.decode(planter.stream)]  # to add words that it scores
        healthy = copy.deepcopy(planter.model)
        planter.plant([fault for fault in FAULTS.values() for _ in range(count)])
        planter.save(folder)
        self.healthy_ids = {t: planter.spellings.get(t, [t]) for t in planter.faults}
        self.lost = lost = LostLoss(healthy, planter.tokenizer, planter.stream, self.healthy_ids)
        self.tokens = {
            kind: [
                t for t, planted in planter.faults.items() if planted == fault and t in lost.at_use
            ]
            for kind, fault in FAULTS.items()
        }
        ids = ",".join(map(str, planter.faults))
        self.scan = json_of("scan", folder, "--ids", ids)
        self.damaged = self.losses(*planter.matrices.values())
        self.healthy = {}
        for token, side in self.damaged:
            if side == "input":
                self.healthy[token, side] = lost.healthy_reading(token)
            else:
                self.healthy[token, side] = lost.writing(token, lost.head.weight[token].detach())

    def losses(self, inputs, outputs=None):
        """By token and side. Each argument gives a row by its token, or several input rows."""
        losses = {}
        for kind, side in COLUMNS:
            for token in self.tokens[kind]:
                if side == "input":
                    rows = inputs[token].detach()
                    losses[token, side] = self.lost.reading(token, rows.view(-1, rows.shape[-1]))
                elif outputs is not None:
                    losses[token, side] = self.lost.writing(token, outputs[token].detach())
        return losses

    def won_back(self, losses, kind, side):
        keys = [(token, side) for token in self.tokens[kind]]
        lost = sum(self.damaged[key] - self.healthy[key] for key in keys)
        return sum(self.damaged[key] - losses[key] for key in keys) / lost

    def print_heading(self):
        print(f"{'':<34}", *(f"{kind} {side} ({len(self.tokens[kind])})" for kind, side in COLUMNS))

    def report(self, name, losses, more=""):
        sides = {side for _, side in losses}
        shares = (f"{self.won_back(losses, *c):>15.0%}" for c in COLUMNS if c[1] in sides)
        worse = len(
            {token for (token, side), loss in losses.items() if loss > self.damaged[token, side]}
        )
        print(f"{name:<34}", *shares, f"  {worse} worse {more}", flush=True)


def new_probe(tokenizer):
    """One more pattern, which played no part in the design of the repair."""
    head, tail, _ = PATTERN.format("\0").split("\0")
    return {
        "head_ids": tokenizer.encode("".join(map(PATTERN.format, EXAMPLES)) + head),
        "tail_ids": tokenizer.encode(tail, add_special_tokens=False),
        "eos_ids": [tokenizer.eos_token_id],
        "max_new_tokens": 10,
        "match": "starts",
    }


def report_peers(planted, spellings):
    planter = planted.planter
    inputs, outputs = planter.matrices.values()
    planted.report(
        "the spelling itself", planted.losses({t: inputs[s] for t, s in spellings.items()})
    )
    planted.report("the mean row (the damage itself)", planted.damaged)
    means = ({t: matrix[s].mean(0) for t, s in spellings.items()} for matrix in (inputs, outputs))
    planted.report("the mean of the pieces", planted.losses(*means))
    everything = real_text.token_stream(planter.tokenizer, real_text.passages(), None)
    # It retrieves its contexts from the same corpora, past the part that is scored.
    unscored = everything[len(planter.stream) :]
    to_distil = {t: spellings[t] for t in planted.tokens["wiped"] + planted.tokens["added"]}
    for rate, rows in token_distillation.distil(planter.model, unscored, to_distil):
        planted.report(f"Token Distillation at {rate:g}", planted.losses(rows))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--seed", type=int, default=102)
    parser.add_argument("--count", type=int, default=12, help="tokens with each kind of fault")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as home:
        os.environ["GLITCHPROBER_HOME"] = home
        planted = PlantedModel(arguments.model, arguments.seed, arguments.count, f"{home}/damaged")
        card = json_of("fix", planted.scan["run"], "--save", f"{home}/fixed")
        saved, tokens = Reference(f"{home}/fixed"), list(planted.planter.faults)
        print(
            f"{len(set(tokens) & set(card['patched']))} of {len(tokens)} patched",
            card["left_alone"],
        )
        probes = [card["probe"], *card["confirmation"], new_probe(saved.tokenizer)]
        passed = [1 - np.mean(saved.failed(probe, tokens)) for probe in probes]
        print(f"repeated: {np.mean(passed):.1%}; by probe", *(f"{share:.0%}" for share in passed))

        layers = saved.model.get_input_embeddings(), saved.model.get_output_embeddings()
        planted.print_heading()
        losses = planted.losses(*(layer.weight for layer in layers))
        planted.report("fix", losses)
        for (token, side), loss in losses.items():
            if loss > (damaged := planted.damaged[token, side]):
                healthy, text = planted.healthy[token, side], saved.decode([token])
                print(
                    f"  {text!r}, {side}: {loss:.2f}; damaged {damaged:.2f}, healthy {healthy:.2f}"
                )
        [(fix, _)] = finished_fixes(Run(Path(card["run"])))
        spellings = {repair.id: repair.spelling for repair in fix.read_repairs("settled")}
        report_peers(planted, {token: spellings.get(token) or [token] for token in tokens})


if __name__ == "__main__":
    main()
