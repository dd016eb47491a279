import subprocess
import sys
import time
from pathlib import Path

from engine.model.loading import load_model
from engine.model.source import resolve
from engine.progress import Reporter
from engine.settings import Settings

SMOL, GPT2, PYTHIA = REAL_MODELS = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "openai-community/gpt2",
    "EleutherAI/pythia-160m",
)
COMMAND = str(Path(sys.executable).with_name("glitchprober"))
# Many blocks in every stage, and a sample with enough failures for a classifier.
SMALL_BLOCKS = ("--block-size", "64", "--sample-rate", "0.4", "--components", "8")


def finish(steps):
    while True:
        try:
            next(steps)
        except StopIteration as end:
            return end.value


def load(name, **settings):
    return finish(load_model(finish(resolve(str(name))), Settings(**settings), Reporter()))


def start(*arguments, **options):
    """The installed command, as a process."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([COMMAND, *map(str, arguments)], **pipes | options)


def wait_until(condition, patience=120):
    deadline = time.monotonic() + patience
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.002)
    return value
