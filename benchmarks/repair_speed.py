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

from glitchprober.engine.commands.ask import ask
from glitchprober.engine.commands.fix import fix
from glitchprober.engine.commands.fix_request import FixRequest
from glitchprober.engine.commands.run_lookup import find_run
from glitchprober.engine.jobs.scheduler import Scheduler
from glitchprober.engine.records.console import Question
from glitchprober.engine.runs.folder import Run
from glitchprober.engine.runs.results import Results
from glitchprober.engine.settings import FixSettings

ASKED = 3


def seconds_to_answer(scheduler, results, token):
    """Until the fixed reply is complete."""
    started = time.perf_counter()
    answers = []
    job = scheduler.submit(partial(ask, results, Question(id=int(token)), {}, answers))
    while not answers or answers[-1].fixed.passed is None:
        assert not job.snapshot.error, job.snapshot.error
        time.sleep(0.05)
    seconds = time.perf_counter() - started
    job.wait(60)
    return seconds


def main(name):
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "run")
        shutil.copytree(find_run(name).path, copy, ignore=shutil.ignore_patterns("fixes"))
        results, scheduler = Results(Run(copy)), Scheduler()
        seconds_to_answer(scheduler, results, np.flatnonzero(results.tested & ~results.failed)[0])
        for token in np.flatnonzero(results.broken & results.tested)[-ASKED:]:
            seconds = seconds_to_answer(scheduler, results, token)
            print(f"console, {results.vocabulary.texts[token]!r}: {seconds:.1f} s", flush=True)
        started = time.time()
        job = scheduler.submit(partial(fix, results.run, FixRequest(FixSettings()), {}))
        assert job.wait(3600) and job.snapshot.state == "finished", job.snapshot.error
        written = sorted(file.stat().st_mtime for file in copy.glob("fixes/*/block-*"))
        longest = np.diff([started, *written]).max()
        print(
            f"fix: {time.time() - started:.0f} s, of which {written[-1] - started:.0f} s to repair"
        )
        print(f"{len(written)} checkpoints, at most {longest:.0f} s apart")


if __name__ == "__main__":
    main(*sys.argv[1:])
