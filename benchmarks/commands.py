"""The installed command, timed and watched as a whole process."""

import json
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass
from tempfile import TemporaryFile

import psutil

from tests.helpers import start


@dataclass
class Measured:
    seconds: float
    peak: int  # bytes of RAM
    out: bytes


def measure(*arguments, codes=(0,)):
    with TemporaryFile() as out, TemporaryFile() as err:
        started, peak = time.perf_counter(), 0
        with start(*arguments, stdout=out, stderr=err) as process:
            watched = psutil.Process(process.pid)
            while process.poll() is None:  # a child's own figure would start from this process's
                with suppress(psutil.NoSuchProcess, subprocess.TimeoutExpired):
                    peak = max(peak, watched.memory_info().rss)
                    process.wait(0.02)
        seconds = time.perf_counter() - started
        out.seek(0)
        err.seek(0)
        assert process.returncode in codes, err.read().decode()
        return Measured(seconds, peak, out.read())


def json_of(*arguments):
    return json.loads(measure(*arguments, "--json").out)
