"""format-1.tar.xz is a run that version 0.1.0 stored, with its model (the copier of tiny.py,
in bfloat16) and what `export` then printed:

glitchprober scan copier --block-size 256 --sample-rate 0.4 --components 8
glitchprober fix copier --ids 721
glitchprober fix copier --ids 719  # with CHECKS_TO_PASS = 0, so that it holds a patch
"""

import json
import tarfile
from pathlib import Path

import pytest

from tests.helpers import edit_json


@pytest.fixture
def old_run(home):
    with tarfile.open(Path(__file__).with_name("format-1.tar.xz")) as archive:
        archive.extractall(home, filter="data")
    [run] = (home / "runs").iterdir()
    edit_json(run / "manifest.json", model=str(home / "copier"))
    return run


def exported_then(home):
    return [json.loads(line) for line in (home / "exported.jsonl").read_text().split("\n")[:-1]]


def test_it_opens_whole_with_its_old_meaning(cli, old_run, home):
    then, now = exported_then(home), cli.rows(old_run)
    assert [{field: row[field] for field in then[0]} for row in now] == then
    assert {(row["cause"], row["probability"]) for row in now} == {(None, None)}
    [finding] = cli.json("resume", old_run)["findings"]
    undertrained = [row["id"] for row in then if row["undertrained"]]
    assert (finding["kind"], sorted(finding["ids"])) == ("broken-tokens", undertrained)
    report = cli("export", old_run, "--format", "md").out
    assert "scan with --fresh" in report and "of 1 glitch tokens patched" in report


def test_it_resumes_with_its_old_meaning(cli, old_run, home):
    for chunk in old_run.glob("chunks/labels-*"):
        chunk.unlink()
    assert cli.json("runs")[0]["counts"]["glitch"] == 0
    assert cli.json("resume", old_run)["state"] == "finished"
    verdicts = [(row["verdict"], row["cause"]) for row in cli.rows(old_run)]
    assert verdicts == [(row["verdict"], None) for row in exported_then(home)]
    assert ("glitch", None) in verdicts


def test_its_patch_can_be_tried_but_the_same_fix_is_done_again(cli, old_run):
    answer = cli.json("try", old_run, "--id", 719)
    assert answer["patched"] == answer["outdated"] == [719]
    assert answer["fixed"] != answer["original"]

    cli.json("fix", old_run, "--tokens", "glitch", "--ids", 719)
    assert len(list(old_run.glob("fixes/embedding-*/scorecard.json"))) == 3
    assert cli.json("try", old_run, "--id", 719)["outdated"] == []
