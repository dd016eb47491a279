"""Times the embedding repair of the same tokens as one batch and one at a time.

.venv/bin/python -m benchmarks.repair_speed RUN [TOKENS]
"""

import random
import sys
import time

from engine.held import Held
from engine.repair.embedding import EmbeddingMethod
from engine.repair.workshop import Workshop
from engine.residence import model_of
from engine.runs.catalog import find_run
from engine.runs.fixes import Fix, tokens_to_fix
from engine.runs.results import Results
from engine.settings import FixSettings, Settings
from engine.worker import Job
from tests.helpers import finish


def seconds_per_token(method, blocks):
    started = time.perf_counter()
    for block in blocks:
        finish(method.repair(block))
    return (time.perf_counter() - started) / sum(map(len, blocks))


def main(run, count=32):
    results, job, settings = Results(find_run(run)), Job(Held()), FixSettings(tokens="failed")
    workshop = Workshop(finish(model_of(results.run, Settings(), job)), results, [], job)
    method = EmbeddingMethod(workshop, Fix(results.run, "benchmark"), settings)
    trained = [t for t in tokens_to_fix(results, settings) if not results.undertrained[t]]
    tokens = random.Random(0).sample(trained, int(count))
    finish(method.prepare(tokens))
    batched = seconds_per_token(method, [tokens])
    alone = seconds_per_token(method, [[token] for token in tokens])
    print(f"{batched:.2f} s a token batched, {alone:.2f} s alone: {alone / batched:.1f}×")


if __name__ == "__main__":
    main(*sys.argv[1:])
