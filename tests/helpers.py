import itertools
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from glitchprober.engine.jobs.progress import Reporter
from glitchprober.engine.model.loading import fetch_model
from glitchprober.engine.model.source import resolve
from glitchprober.engine.runs.folder import Run
from glitchprober.engine.settings import Settings
from glitchprober.engine.steps import finish
from glitchprober.gp_tui.cli import execute

SMOL, GPT2, PYTHIA = REAL_MODELS = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "openai-community/gpt2",
    "EleutherAI/pythia-160m",
)
EMBEDDINGS = "model.embed_tokens.weight"
COMMAND = shutil.which("glitchprober", path=Path(sys.executable).parent) or "glitchprober"
# Many blocks in every stage, and a sample with enough failures for a classifier.
SMALL_BLOCKS = ("--block-size", "64", "--sample-rate", "0.4", "--components", "8")


def load(name, **settings):
    return finish(fetch_model(finish(resolve(str(name))), Settings(**settings), Reporter()))()


def start(*arguments, **options):
    """The installed command, as a process."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([COMMAND, *map(str, arguments)], **pipes | options)


def wait_until(condition, patience=120):
    deadline = time.monotonic() + patience
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return value


def scan_into(home, *arguments):
    """The folder of a run that several tests share."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as ending:
        patch.setenv("GLITCHPROBER_HOME", str(home))
        execute(["scan", *arguments])
    assert ending.value.code == 0
    return next((home / "runs").iterdir())


def fail_at_write(monkeypatch, number):
    """The disk is full for that one checkpoint."""
    writes, write = itertools.count(), Run.write

    def faulty(self, name, /, **arrays):
        if next(writes) == number:
            raise OSError(28, os.strerror(28))
        write(self, name, **arrays)

    monkeypatch.setattr(Run, "write", faulty)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def change_weights(folder, change):
    weights = load_file(folder / "model.safetensors")
    change(weights)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
