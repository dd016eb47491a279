"""Times the console's repairs on the spot, and the checkpoints of a whole fix.

    .venv/bin/python -m benchmarks.repair_speed RUN

It works on a copy of the run, with the model already loaded.
"""

import shutil
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

from engine import jobs
from engine.fix_request import FixRequest
from engine.runs.catalog import find_run
from engine.runs.folder import Run
from engine.runs.results import Results
from engine.settings import FixSettings
from engine.trial import Question
from engine.worker import Engine

ASKED = 3


def seconds_to_answer(engine, results, token):
    """Until the fixed reply is complete."""
    started = time.perf_counter()
    worker = engine.submit(partial(jobs.ask, results, Question(id=int(token)), {}))
    while not (trial := worker.snapshot.trial) or trial.fixed.passed is None:
        assert not worker.snapshot.error, worker.snapshot.error
        time.sleep(0.05)
    seconds = time.perf_counter() - started
    worker.wait(60)
    return seconds


def main(name):
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "run")
        shutil.copytree(find_run(name).path, copy, ignore=shutil.ignore_patterns("fixes"))
        results, engine = Results(Run(copy)), Engine()
        seconds_to_answer(engine, results, np.flatnonzero(results.tested & ~results.failed)[0])
        for token in np.flatnonzero(results.broken & results.tested)[-ASKED:]:
            seconds = seconds_to_answer(engine, results, token)
            print(f"console, {results.vocabulary.texts[token]!r}: {seconds:.1f} s", flush=True)
        started = time.time()
        worker = engine.submit(partial(jobs.fix, results.run, FixRequest(FixSettings()), {}))
        assert worker.wait(3600) and worker.snapshot.state == "finished", worker.snapshot.error
        written = sorted(file.stat().st_mtime for file in copy.glob("fixes/*/block-*"))
        longest = np.diff([started, *written]).max()
        print(
            f"fix: {time.time() - started:.0f} s, of which {written[-1] - started:.0f} s to repair"
        )
        print(f"{len(written)} checkpoints, at most {longest:.0f} s apart")


if __name__ == "__main__":
    main(*sys.argv[1:])
