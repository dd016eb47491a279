"""How far rounding alone moves a reply's lead, and a token's own probability.

    .venv/bin/python -m benchmarks.rounding MODEL...

Each scan of the same random tokens is set against one in float32. `compare` takes its near-ties
from the largest move of a lead.
"""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.commands import json_of
from glitchprober.engine.runs.folder import Run
from glitchprober.engine.runs.results import Results

TOKENS = 600
VARIANTS = {"float32": ("--batch-size", "7", "--fresh"), "float16": (), "bfloat16": ()}


def scan(model, ids, *options):
    chosen = ("--ids", ",".join(map(str, ids)), "--strategy", "exhaustive")
    return Results(Run(Path(json_of("scan", model, *chosen, *options)["run"])))


def report(model):
    ids = np.random.default_rng(0).choice(range(300, 49_000), TOKENS, replace=False)
    exact = scan(model, ids, "--dtype", "float32")
    for dtype, options in VARIANTS.items():
        rounded = scan(model, ids, "--dtype", dtype, *options)
        flipped = exact.failed != rounded.failed
        alike = exact.tested & ~exact.failed & ~flipped
        moves = abs(exact.leads[alike, 0] - rounded.leads[alike, 0])
        leads = np.maximum(exact.leads[flipped, 0], rounded.leads[flipped, 0])
        factors = np.exp(abs(np.log(exact.probabilities / rounded.probabilities)[exact.tested]))
        print(
            f"{model}, {dtype}: leads move by {np.quantile(moves, 0.99):.4f} (99%), at most "
            f"{moves.max():.4f}; {flipped.sum()} flips, at leads up to {leads.max(initial=0):.3f}; "
            f"probabilities by a factor of at most {factors.max():.2f}",
            flush=True,
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        os.environ["GLITCHPROBER_HOME"] = home
        for name in sys.argv[1:]:
            report(name)
