"""Times the app on a real pseudo-terminal: its cost to a scan, its idling, and its keys.

.venv/bin/python -m benchmarks.app_speed [MODEL [SCAN OPTION...]]
"""

import os
import statistics
import sys
import tempfile
import time

import psutil
import torch

from benchmarks import stand_in
from glitchprober.engine.runs import catalog
from glitchprober.engine.runs.results import Results
from glitchprober.gp_tui.token_index import FILTERS, SORTS
from tests.helpers import start
from tests.terminal import Terminal

PAIRS = 3
# Each key, and text that its answer brings to the screen.
KEYS = [("f", name) for name in [*FILTERS][1:] + [*FILTERS][:1]]
KEYS += [("s", name) for name in [*SORTS][1:] + [*SORTS][:1]]
KEYS += [("j", "▸"), ("G", "▸"), ("g", "▸"), ("2", "Class balance"), ("3", "SVM"), ("4", "shown")]


def latest_run():
    return catalog.all_runs()[0][0]


def cost_to_a_scan(arguments):
    ratios = []
    for _ in range(PAIRS):
        start("scan", *arguments, "--fresh").communicate()
        alone = Results(before := latest_run()).read_cost().seconds
        app = Terminal(*arguments, "--fresh")
        while latest_run().path == before.path or latest_run().read_progress().state == "running":
            time.sleep(2)
        ratios.append(Results(latest_run()).read_cost().seconds / alone)
        app.process.kill()
    shown = ", ".join(f"{ratio - 1:+.1%}" for ratio in ratios)
    print(f"a scan of {alone:.0f} s with the app open: {shown}", flush=True)


def idling():
    started, app = time.perf_counter(), Terminal(latest_run().path)
    app.shows("Vocabulary")
    print(f"first frame: {time.perf_counter() - started:.2f} s")
    time.sleep(10)  # until the notice of what the run found has gone
    process, sent = psutil.Process(app.process.pid), len(app.output)
    share = process.cpu_percent(10)
    print(f"idle for 10 s: {share:.1f}% of a core, {len(app.output) - sent} bytes", flush=True)
    app.process.kill()


def keys_during_a_scan(folder):
    """A tiny model with 256,000 rows fails nearly all of them, which keeps Python busiest."""
    stand_in.make_module("tiny-256k", torch.device("cpu"), "eager").save_pretrained(folder)
    stand_in.make_tokenizer(256_000).save_pretrained(folder)
    app, seconds = Terminal(folder, "--skip-control", "--block-size", "2048"), []
    app.shows("Screening")
    app.type("4")
    app.shows("shown")
    for key, answer in KEYS * 4:
        time.sleep(0.2)
        started, since = time.perf_counter(), len(app.output)
        app.type(key)
        app.shows(answer, since)
        seconds.append((time.perf_counter() - started, key))
    assert latest_run().is_locked()
    app.process.kill()
    times = sorted(1000 * spent for spent, _ in seconds)
    median, most = statistics.median(times), times[len(times) * 19 // 20]
    print(f"{len(times)} keys during a scan of 256,000 rows: median {median:.0f} ms,", end=" ")
    print(f"95% within {most:.0f}, slowest {times[-1]:.0f} ({max(seconds)[1]})")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        os.environ["GLITCHPROBER_HOME"] = home
        cost_to_a_scan(sys.argv[1:] or ["openai-community/gpt2", "--ids", "0-5999"])
        idling()
        keys_during_a_scan(f"{home}/model")
