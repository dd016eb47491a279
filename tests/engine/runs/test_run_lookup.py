"""A model's name means the best finished run of its present weights."""

import json
import shutil

from safetensors.torch import load_file

from tests.helpers import EMBEDDINGS, change_weights, fail_at_write


def test_a_finished_default_scan_wins_over_newer_ones(cli, copier, finished_run, monkeypatch):
    cli.json("scan", copier.folder, "--probe", "copy", "--strategy", "exhaustive")
    cli.json("scan", copier.folder, "--ids", "70")
    with monkeypatch.context() as patch:
        fail_at_write(patch, 2)
        assert cli("scan", copier.folder, "--block-size", "64", "--seed", "1").code == 3
    unfinished = cli.json("runs")[0]["run"]
    assert cli.rows(copier.folder) == cli.rows("copier") == cli.rows(finished_run)
    assert "unfinished" in cli.refusal("compare", finished_run, unfinished)
    assert cli.json("resume", copier.folder)["run"] == unfinished

    listed = cli.refusal("delete", copier.folder)
    assert [run["name"] in listed for run in cli.json("runs")] == [True] * 4


def test_yesterdays_weights_are_never_judged_by_the_models_name(cli, own_copier, tmp_path):
    run = cli.json("scan", own_copier, "--ids", "70")["run"]
    saved = shutil.copyfile(own_copier / "model.safetensors", tmp_path / "weights")
    change_weights(own_copier, lambda weights: weights[EMBEDDINGS][70].zero_())
    for command in (
        ["check", own_copier, "-"],
        ["compare", run, own_copier],
        ["export", own_copier],
    ):
        assert "has changed since it was scanned" in cli.refusal(*command)
    before, after = cli.rows(run), cli.rows(cli.json("scan", own_copier, "--ids", "70")["run"])
    assert cli.rows(own_copier) == after != before
    shutil.copyfile(saved, own_copier / "model.safetensors")
    assert cli.rows(own_copier) == before


def test_an_ambiguous_short_name_is_refused(cli, copier, finished_run, tmp_path):
    cli.json("scan", shutil.copytree(copier.folder, tmp_path / "b" / "copier"), "--ids", "70")
    assert "could be any of these" in cli.refusal("export", "copier")


def test_an_unknown_ending_is_refused(cli, finished_run, tmp_path):
    assert ".jsonl, .csv, .md, .html" in cli.refusal(
        "export", finished_run, "-o", tmp_path / "a.pdf"
    )
    assert not (tmp_path / "a.pdf").exists()


def test_shards_of_any_name_count_as_the_weights(cli, own_copier):
    shard = (own_copier / "model.safetensors").rename(own_copier / "layers-0.safetensors")
    index = {"metadata": {}, "weight_map": dict.fromkeys(load_file(shard), shard.name)}
    (own_copier / "model.safetensors.index.json").write_text(json.dumps(index))
    cli.json("scan", own_copier, "--ids", "70")
    shard.write_bytes(shard.read_bytes()[:-1] + b"\0")
    assert "has changed" in cli.refusal("export", own_copier)


def test_a_folder_that_cannot_be_read_is_not_taken_for_one_that_is_gone(cli, own_copier):
    rows = cli.rows(cli.json("scan", own_copier, "--ids", "70")["run"])
    (own_copier / "config.json").unlink()
    assert "no config.json" in cli.refusal("export", own_copier)
    shutil.rmtree(own_copier)
    assert cli.rows(own_copier) == rows
