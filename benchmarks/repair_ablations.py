"""What each loss term and mechanism of the embedding repair is worth, on planted faults.

.venv/bin/python -m benchmarks.repair_ablations MODEL [--seed 0] [--count 8]
"""

import argparse
import os
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

from benchmarks.repair_quality import PlantedModel
from glitchprober.engine.jobs.job import Job
from glitchprober.engine.jobs.model_cache import ModelCache
from glitchprober.engine.repair.embedding.contexts import ContextWriter
from glitchprober.engine.repair.embedding.input_rows import InputTraining
from glitchprober.engine.repair.embedding.method import EmbeddingMethod
from glitchprober.engine.repair.embedding.output_rows import OutputFit
from glitchprober.engine.repair.setup import RepairSetup
from glitchprober.engine.runs.fixes import Fix, FixPlan
from glitchprober.engine.runs.folder import Run
from glitchprober.engine.runs.results import Results
from glitchprober.engine.settings import FixSettings, Settings, TrainingSettings
from tests.helpers import finish

SHAPES = TrainingSettings().shapes
ABLATIONS = {  # settings, or a part that is replaced
    "as it is": {},
    "no KL term": patch.object(InputTraining, "_divergences", lambda *_: 0),
    "no hidden-state term": {"hidden_weight": 0},
    "no far contexts": patch.object(TrainingSettings, "shapes", SHAPES[:2]),
    "only far contexts": patch.object(TrainingSettings, "shapes", SHAPES[2:]),
    "openings at random": patch.object(
        ContextWriter,
        "_suitability",
        lambda self, passages, _: torch.rand(len(self.teachers), len(passages.predictions.hidden)),
    ),
    "no output fit, only the guess": patch.object(
        OutputFit, "fit", lambda _, __, guess, ___: guess
    ),
    "no guess from the input row": {"ridge": 1e6},
    "no cost of moving an output row": {"move_cost": 1e-6},
    "no cost of its logits": {"logit_cost": 0},
}


def measure(planted, setup, name, change):
    """Without the gate, which would hide a bad row."""
    is_settings = isinstance(change, dict)
    training = TrainingSettings(**change) if is_settings else TrainingSettings()
    tokens = [token for token in planted.planter.faults if setup.results.broken[token]]
    plan = FixPlan(settings=FixSettings(), tokens=tokens, keep=[], training=training)
    method = EmbeddingMethod(setup, Fix(setup.run, plan.name), plan)
    setup.model.prepared.clear()
    started = time.perf_counter()
    no_gate = patch("glitchprober.engine.repair.embedding.gate.refusal", return_value=None)
    with nullcontext() if is_settings else change, no_gate:
        finish(method.prepare(tokens))
        repairs = finish(method.repair([t for t in tokens if t not in method.obstacles]))
    seconds, fixed = time.perf_counter() - started, method.patch(repairs)
    inputs, outputs = planted.planter.matrices.values()
    losses = planted.losses(fixed.inputs.written_into(inputs), fixed.outputs.written_into(outputs))
    outcomes = [finish(setup.test(probe, tokens, fixed)) for probe in setup.manifest.probes]
    repeated = np.mean([outcome.passed for probe in outcomes for outcome in probe.values()])
    planted.report(name, losses, f"{repeated:.0%} repeated, {seconds:.0f} s")


def prepare(name, seed, count, home):
    os.environ["GLITCHPROBER_HOME"] = home
    planted = PlantedModel(name, seed, count, f"{home}/damaged")
    results, job = Results(Run(Path(planted.scan["run"]))), Job(ModelCache())
    model = finish(job.models.load_for_run(results.run, Settings(device="cpu"), job))
    planted.print_heading()
    return planted, RepairSetup(model, results, [], job)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=8, help="tokens with each kind of fault")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as home:
        planted, setup = prepare(arguments.model, arguments.seed, arguments.count, home)
        for name, change in ABLATIONS.items():
            measure(planted, setup, name, change)


if __name__ == "__main__":
    main()
