"""Times small jobs through the commands, the app and the Python API, beside loading the model.

.venv/bin/python -m benchmarks.small_jobs [MODEL] [--tokens COUNT] [--ways commands app python]
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

import glitchprober
from benchmarks.baselines import timed
from benchmarks.commands import measure
from glitchprober.engine.runs.folder import Run
from glitchprober.engine.runs.results import Results
from tests.helpers import GPT2
from tests.terminal import Terminal

LOADING = """import sys, transformers
transformers.AutoTokenizer.from_pretrained(sys.argv[1])
transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype="float32")"""


def command(name, *arguments):
    done = measure(*arguments, "--json")
    print(f"  {name}: {done.seconds:.1f} s, {done.peak / 1e9:.1f} GB", flush=True)
    return json.loads(done.out)


def through_commands(model, token, ids):
    run = command("first scan, of a broken token", "scan", model, "--ids", token)["run"]
    command("fix of that token", "fix", run, "--ids", token)
    command("try, after that", "try", run, "--id", token)
    command("next scan, of ten tokens", "scan", model, "--ids", "3000-3009")
    command("next scan, of the sample", "scan", model, "--ids", ",".join(map(str, ids)))


def through_the_app(model, token, ids):
    def until(name, text, keys=""):
        since = len(app.output)
        app.type(keys)
        print(f"  app, {name}: {timed(lambda: app.shows(text, since, 1800)):.1f} s", flush=True)

    app = Terminal(model, "--ids", ",".join(map(str, [token, *ids])))
    until("scan of the sample", "finished · ")
    app.type("5")
    until("a healthy word's verdict", "pass", " people\r")
    app.process.kill()


def through_python(name, token, ids):
    """On a model in memory."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    for label, function in {
        "doctor": glitchprober.doctor,
        "scan of the sample": partial(glitchprober.scan, ids=[token, *ids]),
        "fix of one token": partial(glitchprober.fix, ids=[token]),
    }.items():
        seconds = timed(partial(function, model, tokenizer=tokenizer, progress=False))
        print(f"  Python, {label}: {seconds:.1f} s", flush=True)


WAYS = {"commands": through_commands, "app": through_the_app, "python": through_python}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default=GPT2)
    parser.add_argument("--tokens", type=int, default=1000, help="in the random sample")
    parser.add_argument("--ways", nargs="+", default=list(WAYS), choices=WAYS)
    arguments = parser.parse_args()
    model = arguments.model
    load = partial(subprocess.run, [sys.executable, "-c", LOADING, model], capture_output=True)
    print(f"{model}: loading takes {min(timed(load), timed(load)):.1f} s")
    with tempfile.TemporaryDirectory() as home:
        os.environ["GLITCHPROBER_HOME"] = f"{home}/doctor"
        results = Results(Run(Path(command("doctor", "doctor", model)["run"])))
        token = int((results.broken & results.tested).nonzero()[0][-1])
        ids = random.Random(0).sample(range(len(results.vocabulary)), arguments.tokens)
        os.environ["GLITCHPROBER_HOME"] = f"{home}/others"
        for way in arguments.ways:
            WAYS[way](model, token, ids)


if __name__ == "__main__":
    main()
