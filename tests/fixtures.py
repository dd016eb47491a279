import functools
import gc
import hashlib
import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import orjson
import psutil
import pytest
import torch
import transformers
import typer
from filelock import FileLock
from hypothesis import settings

from glitchprober.gp_tui.cli import execute
from glitchprober.profiles.reading import FOLDER
from tests import tiny
from tests.helpers import EMBEDDINGS, SMALL_BLOCKS, change_weights, scan_into

if workers := int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "0")):  # they share the cores
    torch.set_num_threads(max(1, torch.get_num_threads() // workers))
    os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())

transformers.logging.set_verbosity_error()  # as the command does, before it imports transformers
transformers.logging.disable_progress_bar()

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

typer.main.get_command = functools.cache(typer.main.get_command)  # built anew for each command
gc.set_threshold(100_000)  # as the command does
memory = SimpleNamespace(after_collecting=0)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("GLITCHPROBER_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    return tmp_path / "home"


@pytest.fixture(autouse=True)
def free_loaded_models():
    """Loading freezes the collector, so a process that runs many commands keeps every model."""
    yield
    if resident_bytes() > memory.after_collecting + 2e9:
        gc.unfreeze()
        gc.collect()
        memory.after_collecting = resident_bytes()


def resident_bytes():
    return psutil.Process().memory_info().rss


@pytest.fixture(autouse=True)
def short_stop_check(monkeypatch):
    """A tiny model never ends an answer, however long it may go on."""
    monkeypatch.setattr("glitchprober.engine.diagnose.stopping.REPLY_TOKENS", 4)


@pytest.fixture
def gate(tmp_path):
    """The file for `hold_scan`."""
    (tmp_path / "gate").touch()
    return tmp_path / "gate"


@pytest.fixture(scope="session")
def copier(request, tmp_path_factory):
    """Trained once, and kept in pytest's cache until its recipe or a probe changes."""
    recipe = [Path(tiny.__file__), *sorted((FOLDER / "probes").iterdir())]
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in recipe)).hexdigest()[:12]
    cached = request.config.cache.mkdir("copier") / f"{digest}-{transformers.__version__}"
    with FileLock(f"{cached}.lock"):
        if not cached.exists():
            tiny.train_copier(draft := cached.with_name("draft"))
            draft.rename(cached)
    return tiny.describe_copier(
        shutil.copytree(cached, tmp_path_factory.mktemp("models") / "copier")
    )


@pytest.fixture(scope="session")
def tokenizer():
    return tiny.make_tokenizer()


@pytest.fixture
def own_copier(copier, tmp_path):
    """A copy that the test may change."""
    return shutil.copytree(copier.folder, tmp_path / "own-copier")


@pytest.fixture
def wiped_token(copier, own_copier):
    """A token of `own_copier` whose input row is zero. A fix can patch it."""
    [token] = copier.tokenizer.encode(" woman")
    change_weights(own_copier, lambda weights: weights[EMBEDDINGS][token].zero_())
    return token


@pytest.fixture
def wiped_run(cli, own_copier, wiped_token):
    """A scan in which that is the only broken token."""
    return Path(cli.json("scan", own_copier, "--ids", f"{wiped_token},300-340")["run"])


@pytest.fixture(scope="session")
def _finished_run(copier, tmp_path_factory):
    return scan_into(tmp_path_factory.mktemp("finished"), copier.folder, *SMALL_BLOCKS)


@pytest.fixture
def finished_run(_finished_run, home):
    """The folder of a whole scan of the copier, in this test's home."""
    return shutil.copytree(_finished_run, home / "runs" / _finished_run.name)


@pytest.fixture
def small_scorecard(monkeypatch):
    monkeypatch.setattr("glitchprober.engine.repair.losses.WINDOWS", 2)
    monkeypatch.setattr("glitchprober.engine.repair.scorecard.NORMAL_TOKENS", 8)
    monkeypatch.setattr("glitchprober.engine.repair.real_text.MODULE_CHARACTERS", 2000)


@pytest.fixture
def cli(capfd):
    return Cli(capfd)


class Cli:
    """Runs commands in this process."""

    def __init__(self, capture):
        self._capture = capture

    def __call__(self, *arguments):
        self._capture.readouterr()
        with pytest.raises(SystemExit) as ending:
            execute(list(map(str, arguments)))
        out, err = self._capture.readouterr()
        return SimpleNamespace(code=ending.value.code, out=out, err=err)

    def json(self, *arguments):
        result = self(*arguments, "--json")
        assert result.code == 0, result.err
        return json.loads(result.out)

    def rows(self, run):
        result = self("export", Path(run), "--format", "jsonl")
        assert result.code == 0, result.err
        return [orjson.loads(line) for line in result.out.split("\n")[:-1]]

    def refusal(self, *arguments):
        """The one message of a command that exits with 2."""
        result = self(*arguments)
        assert (result.code, result.out) == (2, ""), result.err
        assert "Traceback" not in result.err
        [message] = [line for line in result.err.splitlines() if line.startswith("Error")]
        return message


def pytest_sessionfinish():
    gc.freeze()  # or pytest ends with several sweeps over the libraries' objects
