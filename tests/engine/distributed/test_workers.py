"""Several processes on one scan, on loopback."""

import json
import socket
import subprocess
import sys

import psutil
import pytest

from glitchprober.engine.detect.scan import Scan
from tests.forked import Forked
from tests.helpers import COMMAND, SMALL_BLOCKS, fail_at_write, wait_until


@pytest.fixture
def leader_waits(monkeypatch):
    """A tiny scan would be over before the other worker had imported torch."""
    complete = Scan._complete_each
    monkeypatch.setattr(
        Scan,
        "_complete_each",
        lambda self, blocks: complete(self, blocks if isinstance(blocks, list) else []),
    )


def torchrun(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", COMMAND, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)  # one value: only rank 0 prints


def test_two_ranks_resume_one_processs_run_to_the_same_verdicts(
    cli, copier, monkeypatch, _finished_run
):
    command = ("scan", copier.folder, *SMALL_BLOCKS, "--device", "cpu")
    with monkeypatch.context() as patch:
        fail_at_write(patch, 3)
        assert cli(*command).code == 3
    summary = torchrun(*command, "--json")
    assert (summary["state"], len(cli.json("runs"))) == ("finished", 1)
    ours, single = (cli.rows(run) for run in (summary["run"], _finished_run))
    assert [row["verdict"] for row in ours] == [row["verdict"] for row in single]


@pytest.mark.parametrize("strategy", ["full", "paper"])
def test_blocks_of_another_worker_equal_ones_own(cli, copier, request, tmp_path, strategy):
    command = ("scan", copier.folder, *SMALL_BLOCKS, "--strategy", strategy, "--device", "cpu")
    single = cli.rows(cli.json(*command)["run"])
    others = psutil.Process().children()
    request.getfixturevalue("leader_waits")
    (tmp_path / "engine.py").write_text("raise SystemExit('not this one')")
    request.getfixturevalue("monkeypatch").chdir(tmp_path)
    shared = cli.rows(cli.json(*command, "--fresh", "--gpus", "2")["run"])
    for ours, expected in zip(shared, single, strict=True):
        assert ours == expected | {"score": pytest.approx(expected["score"], abs=1e-2)}
    assert psutil.Process().children() == others


def test_workers_end_with_a_leader_that_is_killed(copier):
    leader = Forked("scan", copier.folder, "--block-size", "1", "--gpus", "2", "--device", "cpu")
    [helper] = wait_until(psutil.Process(leader.pid).children)
    leader.kill()
    wait_until(lambda: not helper.is_running() or helper.status() == psutil.STATUS_ZOMBIE)


def test_more_gpus_than_there_are(cli, copier):
    assert "--gpus 64 needs as many" in cli.refusal("scan", copier.folder, "--gpus", "64")
