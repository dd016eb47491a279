"""Plants drift, and sets what `compare` reports against the fall in real-text probability.

    .venv/bin/python -m benchmarks.drift_quality MODEL [--seed 101]
    .venv/bin/python -m benchmarks.drift_quality MODEL --later FINE_TUNE

Every row gets a little noise, as from a sound fine-tune, and some output rows are moved further.
With --later, nothing is planted. The truth is from plain transformers.
"""

import argparse
import json
import os
import tempfile

import numpy as np
import torch
from torch.nn.functional import normalize
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import real_text
from benchmarks.commands import json_of, measure
from benchmarks.planted import Planter

WINDOWS, WINDOW_TOKENS, FEWEST_USES = 96, 128, 2
PLANTED, NOISE = 300, 0.03
FALLS = {"tenfold": (np.log(10), 99), "2 to 10": (np.log(2), np.log(10)), "less": (-99, np.log(2))}


def windows_of(tokenizer):
    stream = real_text.token_stream(tokenizer, real_text.passages()[:400], WINDOWS * WINDOW_TOKENS)
    return torch.tensor(stream).view(WINDOWS, WINDOW_TOKENS)


@torch.no_grad()
def log_probabilities(model, windows):
    """The mean for each token, over its uses."""
    parts = [
        model(part).logits[:, :-1].log_softmax(-1).gather(-1, part[:, 1:, None]).flatten()
        for part in windows.split(4)
    ]
    tokens, rows = windows[:, 1:].flatten(), model.config.vocab_size
    return tokens.bincount(torch.cat(parts), rows) / tokens.bincount(minlength=rows)


def plant(planter, windows):
    """Toward the mean row, toward another row, at random, or against the mean hidden state."""
    uses = windows[:, 1:].flatten().bincount()
    rare = ((uses >= FEWEST_USES) & (uses <= 6)).nonzero()[:, 0]
    hidden = planter.model.base_model(windows[:4]).last_hidden_state.flatten(0, 1).mean(0)
    outputs = planter.matrices["output"]
    healthy, mean = outputs.clone(), outputs.mean(0)
    for matrix in planter.matrices.values():
        matrix += NOISE * matrix.std(0) * torch.randn_like(matrix)
    for number, token in enumerate(rare[torch.randperm(len(rare))[:PLANTED]]):
        row, share = healthy[token], float(torch.rand(()))
        size = (row - mean).norm()
        noise = mean + size * normalize(torch.randn_like(row), dim=0)
        other = healthy[torch.randint(len(healthy), ())]
        against = row - 10 * hidden / hidden.square().sum()
        outputs[token] = row.lerp((mean, other, noise, against)[number % 4], 0.7 * share)


def report(base, later, falls, is_judged):
    few = ("--ids", "1000-1015", "--strategy", "exhaustive")
    runs = [json_of("scan", model, *few)["run"] for model in (base, later)]
    done = measure("compare", *runs, "--json", codes=(0, 1))
    is_reported = torch.zeros(len(falls), dtype=torch.bool)
    is_reported[[row["id"] for row in json.loads(done.out)["drifted"]]] = True
    print(f"{int(is_reported.sum()):,} of {len(falls):,} are reported, in {done.seconds:.0f} s")
    for name, (low, high) in FALLS.items():
        among = is_judged & (falls >= low) & (falls < high)
        print(f"fell {name}: {int(is_reported[among].sum()):,} of {int(among.sum()):,} reported")
    print(f"too rare in the text to judge: {int(is_reported[~is_judged].sum()):,} reported")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--later")
    parser.add_argument("--seed", type=int, default=101)
    arguments = parser.parse_args()
    windows = windows_of(AutoTokenizer.from_pretrained(arguments.model))
    with tempfile.TemporaryDirectory() as home:
        os.environ["GLITCHPROBER_HOME"] = home
        planter = Planter(arguments.model, arguments.seed, untie=True)
        before, later = log_probabilities(planter.model, windows), arguments.later
        if not later:
            plant(planter, windows)
            planter.save(later := f"{home}/drifted")
        model = AutoModelForCausalLM.from_pretrained(later, dtype=torch.float32)
        falls = before - log_probabilities(model, windows)
        uses = windows[:, 1:].flatten().bincount(minlength=len(falls))
        report(arguments.model, later, falls, uses >= FEWEST_USES)


if __name__ == "__main__":
    main()
