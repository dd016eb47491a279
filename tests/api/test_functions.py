"""The functions give what the commands give."""

import json
import subprocess
import sys
from dataclasses import asdict

import numpy as np
import pytest
import torch

import glitchprober
from tests.helpers import EMBEDDINGS, change_weights


def test_importing_the_package_and_its_functions_does_not_import_torch():
    script = "import glitchprober, sys; glitchprober.scan; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_scan_is_the_commands_scan(cli, copier):
    ids = [*copier.untrained, *range(300, 320)]
    result = glitchprober.scan(copier.folder, ids=np.array(ids), dtype=torch.float32)
    typed = ("--ids", ",".join(map(str, ids)), "--dtype", "float32")
    summary = cli.json("scan", copier.folder, *typed)
    assert (str(result.run), result.counts) == (summary["run"], summary["counts"])
    assert [finding.model_dump() for finding in result.findings] == summary["findings"] != []
    rows = cli.rows(result.run)
    assert sorted(token.id for token in result.tokens("glitch")) == copier.untrained
    assert sorted(map(asdict, result.tokens("all")), key=lambda row: row["id"]) == rows
    assert {token.id for token in result.tokens("failed")} == {r["id"] for r in rows if r["failed"]}
    assert "8 glitch" in repr(result)


def test_check_gives_the_commands_hits_and_never_passes_what_it_could_not_read(
    cli, finished_run, tmp_path
):
    (file := tmp_path / "data.jsonl").write_text('{"a": "one zorblax", "b": "007x"}\n')
    printed = json.loads(cli("check", finished_run, file, "--field", "a", "--json").out)
    found = glitchprober.check(finished_run, file, field="a")
    assert [asdict(hit) for hit in found.hits] == printed["hits"] != []
    with pytest.raises(glitchprober.InputError, match=r"missing\.txt"):
        glitchprober.check(finished_run, [file, tmp_path / "missing.txt"])


def test_a_folder_is_fixed_saved_and_compared(
    copier, own_copier, wiped_token, tmp_path, small_scorecard
):
    ids = [wiped_token, *range(300, 320)]
    sound, wiped = (glitchprober.scan(model, ids=ids) for model in (copier.folder, own_copier))
    assert [token.id for token in glitchprober.compare(sound, wiped).new] == [wiped_token]
    card = glitchprober.fix(wiped, from_=copier.folder, save=tmp_path / "fixed")
    assert [(score.id, score.teacher) for score in card.tokens] == [(wiped_token, "reference")]
    change = glitchprober.compare(wiped, glitchprober.scan(tmp_path / "fixed", ids=ids))
    assert ([token.id for token in change.gone], change.new) == ([wiped_token], [])


def test_a_model_that_cannot_be_scanned_raises_with_the_cause(own_copier):
    change_weights(own_copier, lambda weights: weights[EMBEDDINGS].zero_())
    with pytest.raises(glitchprober.InputError, match="common words"):
        glitchprober.scan(own_copier, ids=[300])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"ids": []}, "--ids"),
        ({"ids": [-1]}, "--ids"),
        ({"ids": [10**6]}, "only 0 to"),
        ({"prob": "echo"}, "--prob"),
        ({"tokenizer": object()}, "model in memory"),
    ],
)
def test_a_bad_option_raises_with_its_name(copier, options, cause):
    with pytest.raises(glitchprober.InputError, match=cause):
        glitchprober.scan(copier.folder, **options)
