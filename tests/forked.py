"""The command as a process of its own, forked from one that has imported the libraries already."""

import importlib
import multiprocessing
import os
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from huggingface_hub import constants, hf_api

from glitchprober.engine.detect.scan import Scan
from glitchprober.gp_tui.cli import main

PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(
    [
        "tests.forked",
        "glitchprober.engine.detect.launch",
        "glitchprober.engine.model.loading",
        "glitchprober.engine.repair.fixing",
        "glitchprober.engine.distributed.leader",
        "sklearn.svm",
        "transformer_lens.factories.architecture_adapter_factory",
        "transformer_lens.model_bridge.sources._bridge_builder",
    ]
)


class Forked:
    """Much like a Popen. `prepare` is called in the process, ahead of the command."""

    def __init__(self, *arguments, prepare=None, **variables):
        self.arguments, self._folder = list(map(str, arguments)), TemporaryDirectory()
        self._streams = [Path(self._folder.name, name) for name in ("out", "err")]
        ready = PROCESSES.Event()
        given = self.arguments, os.environ | variables, self._streams, prepare, ready
        self._process = PROCESSES.Process(target=_run, args=given, daemon=True)
        self._process.start()
        self.pid = self._process.pid
        assert ready.wait(120)

    def wait(self, seconds=120):
        """The exit code, or None if it is still running after that long."""
        self._process.join(seconds)
        return self._process.exitcode

    def result(self):
        """The exit code, standard output and standard error."""
        return self.wait(), *(stream.read_text() for stream in self._streams)

    def send_signal(self, number):
        os.kill(self.pid, number)

    def kill(self):
        self._process.kill()
        return self.wait()


def _run(arguments, variables, streams, prepare, ready):
    os.environ.clear()
    os.environ.update(variables)
    hf_api.api.endpoint = importlib.reload(constants).ENDPOINT  # which are read on import
    for number, stream in enumerate(streams, 1):
        os.dup2(os.open(stream, os.O_WRONLY | os.O_CREAT), number)
    if prepare:
        prepare()
    sys.stdin = sys.__stdin__ = os.fdopen(0, closefd=False)
    sys.stdout = sys.__stdout__ = os.fdopen(1, "w", closefd=False)
    sys.stderr = sys.__stderr__ = os.fdopen(2, "w", buffering=1, closefd=False)
    sys.argv[1:] = arguments
    ready.set()
    main()


def hold_scan(gate):
    """A scan stores one block, and then waits for as long as that file exists."""
    complete = Scan._complete

    def held(self, index):
        while self._results.labelled and gate.exists():
            time.sleep(0.02)
            yield
        return (yield from complete(self, index))

    Scan._complete = held
