"""Times each feature through the command line and the app, on a small and a large vocabulary.

    .venv/bin/python -m benchmarks.command_speed [SIZE or MODEL...] [--skip STRATEGY...]

A size stands for a tiny model with that many tokens. Times are those of the whole process.
"""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path
from typing import get_args

from benchmarks import wide_copier
from benchmarks.commands import measure
from glitchprober.engine.runs.folder import Run, chunk
from glitchprober.engine.settings import StrategyName
from tests.terminal import Terminal

FIXED = 16
SLOW_PROBE_IDS = "5000-5999"


def timed(name, *arguments, **options):
    done = measure(*arguments, **options)
    print(f"  {name}: {done.seconds:.1f} s, {done.peak / 1e6:,.0f} MB", flush=True)
    return done.out


def scan(name, model, *options):
    summary = json.loads(timed(name, "scan", model, *options, "--json"))
    print(f"    after loading: {summary['seconds']['scan']:.1f} s, {summary['counts']}")
    return Path(summary["run"])


def through_commands(model, skipped, home):
    run = scan("scan", model)
    for strategy in [name for name in get_args(StrategyName) if name not in ("full", *skipped)]:
        scan(f"scan --strategy {strategy}", model, "--strategy", strategy)
    for probe in ("paper", "authors"):
        options = ("--probe", probe, "--ids", SLOW_PROBE_IDS, "--skip-control")
        scan(f"scan --probe {probe} of 1,000 tokens", model, *options)
    stored = Run(run)
    stored.remove(chunk("labels", len(stored.manifest.blocks) - 1))
    timed("resume, for the last block", "resume", run)
    timed("runs", "runs")
    timed("compare", "compare", run, run, "--runs-only")
    for format_ in ("html", "md", "csv", "jsonl"):
        rows = timed(f"export --format {format_}", "export", run, "--format", format_)
    bad = [row["id"] for row in map(json.loads, rows.splitlines()) if row["verdict"] == "glitch"]
    ids = ",".join(map(str, bad[:: len(bad) // FIXED][:FIXED]))
    card = json.loads(timed(f"fix of {FIXED} tokens", "fix", run, "--ids", ids, "--json"))
    if card["patched"]:
        timed("fix --save, after that", "fix", run, "--ids", ids, "--save", f"{home}/fixed")
    tokens = card["patched"] + [entry["id"] for entry in card["left_alone"]]
    timed("try", "try", run, "--id", tokens[0])
    return run, tokens


def through_the_app(run, tokens):
    def until(name, text, keys=""):
        started, since = time.perf_counter(), len(app.output)
        app.type(keys)
        app.shows(text, since)
        print(f"  app, {name}: {time.perf_counter() - started:.2f} s", flush=True)

    app = Terminal(run)
    until("opening the run", "What to do")
    until("then its tokens", "shown", "4")
    until("then the console", "Original", "5")
    for name, token in zip(("first answer, with loading", "next answer"), tokens, strict=False):
        time.sleep(2)  # until the last answer has ended
        until(name, "FAIL", f"#{token}\r")
    app.process.kill()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=["25000", "250000"])
    parser.add_argument("--skip", nargs="+", default=[], choices=get_args(StrategyName))
    arguments = parser.parse_args()
    for model in arguments.models:
        print(model, flush=True)
        with tempfile.TemporaryDirectory() as home:
            os.environ["GLITCHPROBER_HOME"] = home
            if model.isdigit():
                wide_copier.make(f"{home}/model", int(model))
                model = f"{home}/model"
            through_the_app(*through_commands(model, arguments.skip, home))


if __name__ == "__main__":
    main()
