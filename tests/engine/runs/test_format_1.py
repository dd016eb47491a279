"""format-1.tar.xz is a run that version 0.1.0 stored, with what `export` then printed of it:

glitchprober scan openai-community/gpt2 --ids 262,1776,2941,30905,42089 --block-size 2
glitchprober fix openai-community/gpt2 --ids 42089
"""

import json
import tarfile
from pathlib import Path

import pytest

NEW_FIELDS = {"cause": None, "probability": None, "text_probability": None, "role": None}


@pytest.fixture
def old_run(home):
    with tarfile.open(Path(__file__).with_name("format-1.tar.xz")) as archive:
        archive.extractall(home / "runs", filter="data")
    return next((home / "runs").iterdir())


def assert_exports_as_it_did(cli, run):
    then = [json.loads(line) for line in (run / "exported.jsonl").read_text().splitlines()]
    now = cli.rows(run)
    assert [now[row["id"]] for row in then] == [row | NEW_FIELDS for row in then]
    assert (now[2941]["text"], now[2941]["verdict"]) == ("ccording", "glitch")


def test_it_opens_whole_with_its_old_meaning(cli, old_run):
    assert_exports_as_it_did(cli, old_run)
    [finding] = cli.json("resume", old_run)["findings"]
    assert (finding["kind"], sorted(finding["ids"])) == ("broken-tokens", [30905, 42089])
    report = cli("export", old_run, "--format", "md").out
    assert "scan with --fresh" in report and "1 of 1 glitch tokens patched" in report


def test_it_resumes_with_its_old_meaning(cli, old_run):
    for chunk in sorted(old_run.glob("chunks/labels-*"))[1:]:
        chunk.unlink()
    assert cli.json("runs")[0]["counts"]["glitch"] < 4
    assert cli.json("resume", old_run)["state"] == "finished"
    assert_exports_as_it_did(cli, old_run)
