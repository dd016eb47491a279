"""kill -9 at seeded random moments. `-n0 --kills 100` is the full test."""

import multiprocessing
import os
import random
import shutil
import time
from collections import Counter

from glitchprober.engine.repair import fixing, losses, scorecard
from glitchprober.engine.runs import catalog
from glitchprober.engine.runs.fixes import finished_fixes
from glitchprober.gp_tui.cli import execute
from tests.helpers import SMALL_BLOCKS

PROCESSES = multiprocessing.get_context("forkserver")  # which imports torch only once
PROCESSES.set_forkserver_preload(
    [
        "glitchprober.engine.repair.fixing",
        "glitchprober.engine.distributed.leader",
        "glitchprober.engine.detect.launch",
        "sklearn.svm",
        "transformer_lens.factories.architecture_adapter_factory",
    ]
)


def run_command(home, arguments, ready):
    """With a short fix in many blocks."""
    os.environ["GLITCHPROBER_HOME"] = str(home)
    fixing.MAX_BLOCK, losses.WINDOWS = 2, 1
    scorecard.real_texts = lambda _: {"prose": ["the way of the word " * 40]}
    ready.set()
    execute([*arguments, "--device", "cpu"])


def is_killed(home, arguments, after=None):
    process = PROCESSES.Process(
        target=run_command, args=(home, arguments, ready := PROCESSES.Event())
    )
    process.start()
    assert ready.wait(120)
    process.join(after)
    process.kill()
    process.join()
    assert process.exitcode in (0, -9)
    return process.exitcode != 0


def outcome(cli):
    [run] = catalog.all_runs()[0]
    [(fix, card)] = finished_fixes(run)
    pairs = [(repair.row, repair.output_row) for repair in fix.read_repairs("settled")]
    rows = [row.tolist() for pair in pairs for row in pair if row is not None]
    assert rows and catalog.overview(run).state == "finished"
    return cli.rows(run.path), card.model_dump(exclude={"created"}), rows


def test_every_resume_ends_with_the_results_of_an_unbroken_run(cli, copier, home, request):
    commands = [("scan", copier.folder, *SMALL_BLOCKS), ("fix", copier.folder)]
    is_killed(home, ["scan", "--help"])  # starts the server
    seconds = {}
    for command in commands:
        started = time.monotonic()
        is_killed(home, command)
        seconds[command] = time.monotonic() - started
    unbroken, rng, kills = outcome(cli), random.Random(0), Counter()
    while kills.total() < request.config.getoption("--kills") or len(kills) < len(commands):
        shutil.rmtree(home)
        for command in commands:
            for _ in range(4):
                if not is_killed(home, command, rng.uniform(0, 0.8 * seconds[command])):
                    break
                kills[command[0]] += 1
            is_killed(home, command)
        assert outcome(cli) == unbroken
