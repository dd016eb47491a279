import itertools
import json
import os
import shutil
import signal
import subprocess
from functools import partial
from pathlib import Path

import pytest

from glitchprober.engine.commands import scan
from glitchprober.engine.commands.existing import follow
from glitchprober.engine.jobs.progress import Progress
from glitchprober.engine.runs.folder import Run
from tests.forked import Forked, hold_scan
from tests.helpers import COMMAND, SMALL_BLOCKS, fail_at_write, wait_until


def labels_written(home):
    return {file.name: file.stat().st_mtime_ns for file in home.glob("runs/*/chunks/labels*")}


@pytest.mark.parametrize(
    "options", [(), ("--strategy", "paper"), ("--dtype", "bfloat16")], ids=["full", "paper", "bf16"]
)
def test_a_break_at_any_checkpoint_resumes_to_the_same_results(
    cli, copier, home, monkeypatch, options
):
    command = ("scan", copier.folder, "--ids", "300-599", *SMALL_BLOCKS, *options)
    unbroken = cli.rows(cli.json(*command)["run"])
    assert any(row["score"] is not None for row in unbroken)
    for number in itertools.count(1, 4 if options else 1):
        shutil.rmtree(home)
        with monkeypatch.context() as patch:
            fail_at_write(patch, number)
            result = cli(*command)
        if result.code == 0:
            break
        assert (result.code, "No space left" in result.err) == (3, True)
        kept = labels_written(home)
        assert cli.rows(cli.json("resume")["run"]) == unbroken
        assert kept.items() <= labels_written(home).items()
    assert number > 12


def test_a_disk_that_is_full_from_the_start_is_named_and_left_clean(cli, copier, home, monkeypatch):
    def full(*_):
        raise OSError(28, os.strerror(28))

    monkeypatch.setattr(Run, "write_progress", full)
    result = cli("scan", copier.folder)
    assert (result.code, f"No space left on device: {home}" in result.err) == (3, True)
    assert not list(home.glob("runs/*"))


@pytest.mark.parametrize(
    "file",
    [
        "chunks/labels-00000.npz",
        "chunks/labels-00002.npz",
        "chunks/labels-00008.npz",
        "chunks/scores-00008.npz",
        "classifier.npz",
    ],
)
def test_a_damaged_checkpoint_is_computed_again(cli, finished_run, file):
    whole = cli.rows(finished_run)
    (finished_run / file).write_bytes((finished_run / file).read_bytes()[:-40])
    assert cli.json("runs")[0]["state"] == "interrupted"
    assert cli.rows(cli.json("resume")["run"]) == whole


@pytest.fixture
def held_scan(copier, home, gate):
    command = ("scan", copier.folder, "--block-size", "32", "--strategy", "exhaustive")
    process = Forked(*command, "--json", prepare=partial(hold_scan, gate))
    wait_until(lambda: labels_written(home))
    return process


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, "stop"])
def test_a_stopped_scan_exits_with_130_and_keeps_its_work(cli, copier, held_scan, how):
    if how == "stop":
        assert cli.json("runs")[0]["state"] == "running"
        assert "is running" in cli.refusal("delete", copier.folder)
        assert cli("stop", copier.folder).code == 0
    else:
        held_scan.send_signal(how)
    code, out, _ = held_scan.result()
    summary = json.loads(out)
    assert (code, summary["state"]) == (130, "interrupted")
    assert summary["counts"]["normal"] > 0 < summary["counts"]["unchecked"]


def test_the_same_command_follows_a_running_scan_which_outlives_a_hang_up(
    cli, held_scan, gate, monkeypatch
):
    held_scan.send_signal(signal.SIGHUP)
    monkeypatch.setattr(scan, "follow", lambda *given: gate.unlink() or follow(*given))
    summary = cli.json(*held_scan.arguments[:-1])
    assert (held_scan.wait(), summary["state"]) == (0, "finished")
    assert (summary["seconds"]["load"], len(cli.json("runs"))) == (0, 1)


def interrupt(cli, monkeypatch, *command):
    with monkeypatch.context() as patch:
        fail_at_write(patch, 2)
        assert cli(*command).code == 3
    return Path(cli.json("runs")[0]["run"])


def test_a_changed_model_is_never_mixed_into_an_old_run(cli, own_copier, monkeypatch):
    old = interrupt(cli, monkeypatch, "scan", own_copier)
    weights = own_copier / "model.safetensors"
    times, data = weights.stat(), bytearray(weights.read_bytes())
    data[-4] ^= 1
    weights.write_bytes(data)
    os.utime(weights, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert "has changed" in cli.refusal("resume", old)
    assert cli.json("scan", own_copier)["run"] != str(old)


def test_a_resume_uses_the_stored_prompt(cli, own_copier, monkeypatch):
    clock = "{{ strftime_now('%S.%f') }} {{ messages[0].content }}"
    (own_copier / "chat_template.jinja").write_text(clock)
    command = ("scan", own_copier, "--probe", "paper", "--skip-control")
    stored = Run(interrupt(cli, monkeypatch, *command)).manifest.probe.head_ids
    monkeypatch.setattr("glitchprober.engine.detect.checks.compile_probe", None)
    assert cli.json(*command)["probe"]["head_ids"] == stored


def test_a_run_from_a_newer_version_is_left_alone(cli, finished_run):
    file = finished_run / "manifest.json"
    file.write_text(file.read_text().replace('"format_version":2', '"format_version":99'))
    assert "newer glitchprober" in cli.refusal("resume", finished_run)
    assert "newer glitchprober" in cli("runs").err


def test_a_run_copied_from_another_machine_in_mid_job_resumes(
    cli, copier, monkeypatch, tmp_path, _finished_run
):
    """Its lock, its progress and a request to stop are as stale as after a reboot."""
    run = Run(interrupt(cli, monkeypatch, "scan", copier.folder, *SMALL_BLOCKS))
    run.write_progress(Progress(state="running", run="/elsewhere"))
    run.stop_request.touch()
    lock = run.try_lock()
    copy = shutil.copytree(run.path, tmp_path / "other" / "runs" / "renamed")
    monkeypatch.setenv("GLITCHPROBER_HOME", str(tmp_path / "other"))
    assert cli.json("runs")[0]["state"] == "interrupted"
    assert cli.json("resume", "renamed")["run"] == str(copy)
    assert cli.rows(copy) == cli.rows(_finished_run)
    lock.release()


def test_a_read_only_data_dir_is_named_and_can_still_be_read(copier, finished_run, home):
    # Without this capability, root obeys permissions too.
    prefix = ["setpriv", "--bounding-set=-dac_override"] * (os.geteuid() == 0)

    def command(*arguments):
        return subprocess.run([*prefix, COMMAND, *arguments], capture_output=True, text=True)

    subprocess.run(["chmod", "-R", "a-w", home], check=True)
    try:
        for arguments in (("scan", copier.folder), ("fix", finished_run)):
            refused = command(*arguments)
            assert (refused.returncode, "GLITCHPROBER_HOME" in refused.stderr) == (2, True)
        assert "zorblax" in command("export", finished_run).stdout
    finally:
        subprocess.run(["chmod", "-R", "u+w", home], check=True)
