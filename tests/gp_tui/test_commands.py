import csv
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from glitchprober.engine.jobs.progress import Progress
from glitchprober.gp_tui.cli import COMMANDS
from glitchprober.gp_tui.cli import cli as application
from glitchprober.gp_tui.cli.meters import LogMeter
from tests import tiny
from tests.helpers import SMALL_BLOCKS, start

FIELDS = "id text verdict failed undertrained unreachable reason reply score"
FIELDS += " cause probability text_probability role"


def test_the_json_has_the_documented_fields(cli, copier, finished_run):
    summary = cli.json("scan", copier.folder, *SMALL_BLOCKS)
    rows = cli.rows(finished_run)
    assert (summary["run"], summary["state"]) == (str(finished_run), "finished")
    assert summary["forward"] == "shared-head"
    assert set(summary["seconds"]) == {"load", "scan"}
    for probe in (summary["probe"], *summary["confirmation"]):
        assert {"name", "head_ids", "tail_ids", "eos_ids", "max_new_tokens", "match"} <= set(probe)
    verdicts = [row["verdict"] for row in rows]
    names = ("normal", "fragile", "glitch", "untestable", "unchecked")
    assert summary["counts"] == {name: verdicts.count(name) for name in names}
    assert {" ".join(row) for row in rows} == {FIELDS}
    [listed] = cli.json("runs")
    assert all(listed[key] == summary[key] for key in ("run", "model", "state", "counts"))


def test_which_options_make_another_run(cli, copier, finished_run):
    def run_of(*options):
        return cli.json("scan", copier.folder, *SMALL_BLOCKS, *options)["run"]

    assert run_of("--device", "cpu", "--batch-size", "3", "--seed", "0") == str(finished_run)
    other, fresh = run_of("--svm-c", "0.5"), run_of("--fresh")
    assert len({str(finished_run), other, fresh}) == 3
    assert run_of() == fresh


def test_run_is_a_folder_then_a_name_then_a_models_whole_scan(cli, copier, finished_run):
    partial = Path(cli.json("scan", copier.folder, "--ids", "70")["run"])
    assert cli.json("resume", partial.name)["run"] == str(partial)
    assert cli.json("resume", copier.folder)["run"] == str(finished_run)
    assert cli("delete", finished_run.name).code == 0
    assert not finished_run.exists()
    assert cli.json("resume", copier.folder)["run"] == str(partial)


def test_delete_leaves_a_folder_that_is_no_run_alone(cli, own_copier):
    (own_copier / "manifest.json").write_text("{}")
    assert "no run" in cli.refusal("delete", own_copier)
    assert (own_copier / "model.safetensors").exists()


def test_without_a_terminal_the_default_command_scans(cli, copier):
    assert cli.json(copier.folder, "--ids", "70")["counts"]["normal"] == 1
    assert "needs a terminal" in cli.refusal()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("--ids", "9-3"), "ends before it starts"),
        (("--ids", "a"), "--ids"),
        (("--ids", ""), "--ids"),
        (("--ids", "0-99999999999999999999"), "has only 0 to"),
        (("--key-layers", "7"), "has only 0 to 1"),
        (("--sample-rate", "0"), "--sample-rate"),
        (("--sample-rate", "nan"), "--sample-rate"),
        (("--strategy", "best"), "'hunter' or 'magikarp'"),
        (("--features", "mlp"), "attention,gate,data"),
        (("--device", "cuda:99"), "no device 'cuda:99'"),
        (("--probe", "ecko"), "echo, paper"),
        (("--colour",), "--colour"),
    ],
)
def test_a_bad_option_gets_one_message(cli, copier, options, cause):
    assert cause in cli.refusal("scan", copier.folder, *options)
    assert cli.json("runs") == []


def test_token_text_is_exact_in_json_and_never_raw_on_the_terminal(cli, copier, finished_run):
    assert [cli.rows(finished_run)[i]["text"] for i in copier.untrained] == tiny.UNTRAINED
    summary = cli("resume", finished_run).out
    assert r'"\x1b[2J"' in summary and '"[/INST]"' in summary
    for text in (summary, cli("export", finished_run).out):
        assert not {"\x1b", "\u202e", "\0"} & set(text)


def test_csv_cells_stay_text_in_a_spreadsheet(cli, copier, finished_run, tmp_path):
    assert cli("export", finished_run, "-o", tmp_path / "out.csv").code == 0
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["verdict"] for row in rows] == [row["verdict"] for row in cli.rows(finished_run)]
    shown = [rows[i]["text"] for i in copier.untrained]
    assert shown == [
        *("[/INST]", "'=cmd()", "<script>", r"\x1b[2J", r"\u202eabc", "zorblax", "a|`b", "'007x")
    ]
    cells = [row[name].lstrip() for row in rows for name in ("text", "reply")]
    assert not any(cell.startswith(tuple("=+-@")) for cell in cells)


def test_an_export_to_a_missing_folder_is_refused(cli, finished_run, tmp_path):
    assert "Cannot write" in cli.refusal("export", finished_run, "-o", tmp_path / "no" / "x.jsonl")


@pytest.mark.parametrize("command", ["--help", "runs", "export RUN", "resume RUN"])
def test_reading_a_run_imports_no_model_library(finished_run, command):
    arguments = [str(finished_run) if word == "RUN" else word for word in command.split()]
    process = start(*arguments, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in process.communicate()[1].splitlines()}
    assert (process.returncode, "typer" in imported) == (0, True)
    assert not imported & {"torch", "transformers", "sklearn", "textual"}


def test_a_folder_with_its_own_engine_py_is_no_obstacle(finished_run, tmp_path):
    (tmp_path / "engine.py").write_text("raise SystemExit('wrong engine')")
    assert finished_run.name in start("runs", cwd=tmp_path).communicate()[0]
    detached = [sys.executable, "-P", "-m", "glitchprober.gp_tui", "runs"]
    assert finished_run.name in subprocess.check_output(detached, cwd=tmp_path, text=True)


def test_a_slip_gets_the_command_that_was_meant(cli):
    assert cli.refusal("scna", "x").endswith("glitchprober scan")
    assert cli.refusal("exprot").endswith("glitchprober export")
    assert "glitchprober scan maker/model" in cli.refusal("check", "maker/model", "a.txt")


@pytest.mark.parametrize("name", COMMANDS)
def test_each_commands_help_has_examples_that_parse(cli, name):
    page = cli(name, "--help").out
    examples = re.findall(r"^  glitchprober (.*)", page, re.MULTILINE)
    assert examples
    for example in examples:
        arguments = shlex.split(example.removeprefix(f"{name} "))
        typer.main.get_command(application).commands[name].make_context(name, arguments)
    assert ("--sample-rate" in page) == ("--sample-rate" in page.partition("paper's param")[2])


def test_a_log_says_each_thing_once(capsys):
    meter = LogMeter()
    for stage in ("load", "checkup", "load", "checkup", "load"):
        meter.show(Progress(stage=stage))
    assert capsys.readouterr().err.splitlines() == ["Loading", "Checking the model"]
