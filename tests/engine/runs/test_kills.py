"""kill -9 at seeded random moments. `-n0 --kills 100` is the full test."""

import random
import shutil
import time
from collections import Counter

from glitchprober.engine.repair import fixing, losses, scorecard
from glitchprober.engine.runs import catalog
from glitchprober.engine.runs.fixes import finished_fixes
from tests.forked import Forked
from tests.helpers import SMALL_BLOCKS


def shorten_fix():
    """Into many blocks."""
    fixing.MAX_BLOCK, losses.WINDOWS = 2, 1
    scorecard.real_texts = lambda _: {"prose": ["the way of the word " * 40]}


def is_killed(arguments, after=None):
    process = Forked(*arguments, "--device", "cpu", prepare=shorten_fix)
    process.wait(after)
    code = process.kill()
    assert code in (0, -9)
    return code != 0


def outcome(cli):
    [run] = catalog.all_runs()[0]
    [(fix, card)] = finished_fixes(run)
    pairs = [(repair.row, repair.output_row) for repair in fix.read_repairs("settled")]
    rows = [row.tolist() for pair in pairs for row in pair if row is not None]
    assert rows and catalog.overview(run).state == "finished"
    return cli.rows(run.path), card.model_dump(exclude={"created"}), rows


def test_every_resume_ends_with_the_results_of_an_unbroken_run(cli, copier, home, request):
    commands = [("scan", copier.folder, *SMALL_BLOCKS), ("fix", copier.folder)]
    is_killed(["scan", "--help"])  # starts the server
    seconds = {}
    for command in commands:
        started = time.monotonic()
        is_killed(command)
        seconds[command] = time.monotonic() - started
    unbroken, rng, kills = outcome(cli), random.Random(0), Counter()
    while kills.total() < request.config.getoption("--kills") or len(kills) < len(commands):
        shutil.rmtree(home)
        for command in commands:
            for _ in range(4):
                if not is_killed(command, rng.uniform(0, 0.8 * seconds[command])):
                    break
                kills[command[0]] += 1
            is_killed(command)
        assert outcome(cli) == unbroken
