"""Each kind of fault gets its own cure. Saved models are read with plain transformers."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests import tiny
from tests.helpers import EMBEDDINGS, change_weights
from tests.reference import Reference

HEAD = "lm_head.weight"

pytestmark = pytest.mark.usefixtures("small_scorecard")


def weights(folder):
    return load_file(f"{folder}/model.safetensors")


def teachers(card):
    return {score["id"]: score["teacher"] for score in card["tokens"]}


def test_a_reference_model_gives_its_rows(cli, copier, wiped_run, wiped_token, tmp_path):
    card = cli.json("fix", wiped_run, "--from", copier.folder, "--save", tmp_path / "fixed")
    assert teachers(card) == {wiped_token: "reference"}
    healthy, saved = weights(copier.folder), weights(tmp_path / "fixed")
    assert all(torch.equal(healthy[name], saved[name]) for name in healthy)


def test_a_reference_that_is_no_better_is_not_copied(cli, wiped_run, wiped_token, own_copier):
    twin = shutil.copytree(own_copier, own_copier.with_name("twin"))
    assert teachers(cli.json("fix", wiped_run, "--from", twin)) == {wiped_token: "spelling"}


@pytest.mark.parametrize(
    ("shape", "cause"), [({"seed": 9}, "unrelated"), ({"hidden_size": 32}, "width")]
)
def test_a_foreign_reference_is_refused(cli, copier, wiped_run, tmp_path, shape, cause):
    tiny.random_model(tmp_path / "other", copier.tokenizer, tie_word_embeddings=False, **shape)
    assert cause in cli.refusal("fix", wiped_run, "--from", tmp_path / "other")
    assert cli.json("runs")[0]["state"] == "finished"


def test_a_control_token_is_given_the_meaning_of_a_text(cli, copier, finished_run, tmp_path):
    options = ("--ids", 1, "--as", "1= woman", "--save", tmp_path / "fixed")
    card = cli.json("fix", finished_run, *options)
    assert teachers(card) == {1: "text"}
    assert Reference(tmp_path / "fixed").replies(card["probe"], [1])[0].startswith(" woman")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("--as", "Paris"), "a token's id and a short text"),
        (("--as", "99999=a"), "only 0 to"),
        (("--as", "70=a", "--as", "70=b"), "two texts"),
        (("--as", "70=zorblax"), "not broken themselves"),
        (("--as", "70=a", "--method", "rule"), "--method embedding"),
    ],
)
def test_a_bad_meaning_gets_one_message(cli, finished_run, options, cause):
    assert cause in cli.refusal("fix", finished_run, *options)


def test_a_token_without_a_spelling_is_left_alone_and_skipped_ids_are_listed(
    cli, copier, own_copier, wiped_token
):
    [byte] = copier.tokenizer.encode("~")
    change_weights(own_copier, lambda weights: weights[EMBEDDINGS][byte].zero_())
    run = cli.json("scan", own_copier, "--ids", f"{byte},{wiped_token},300-340")["run"]
    healthy = next(row["id"] for row in cli.rows(run) if row["verdict"] == "normal")
    card = cli.json("fix", run, "--ids", f"{byte},{wiped_token},{healthy},400")
    assert card["patched"] == [wiped_token]
    assert [(e["id"], e["reason"][:10]) for e in card["left_alone"]] == [(byte, "no teacher")]
    assert {e["id"]: e["reason"] for e in card["skipped"]} == {
        healthy: "healthy",
        400: "not scanned",
    }


def test_non_finite_rows_are_replaced_in_the_saved_model(cli, tokenizer, tmp_path):
    [token], folder = tokenizer.encode(" woman"), tmp_path / "model"
    tiny.random_model(folder, tokenizer, rows=8000, tie_word_embeddings=False)
    change_weights(folder, lambda weights: weights[HEAD][token].fill_(torch.nan))
    run = cli.json("scan", folder, "--ids", token, "--skip-control")["run"]
    assert cli.json("fix", run, "--ids", token, "--save", tmp_path / "fixed")["patched"] == [token]
    assert all(tensor.isfinite().all() for tensor in weights(tmp_path / "fixed").values())


def test_a_gemma_stays_tied(cli, tokenizer, tmp_path):
    tiny.random_model(tmp_path / "gemma", tokenizer, "gemma", tie_word_embeddings=True)
    run = cli.json("scan", tmp_path / "gemma", "--ids", "300-311", "--skip-control")["run"]
    options = ("--ids", 1, "--as", "1= woman", "--save", tmp_path / "fixed")
    assert cli.json("fix", run, *options)["patched"] == [1]
    old, new = weights(tmp_path / "gemma"), weights(tmp_path / "fixed")
    assert old.keys() == new.keys()
    assert (old[EMBEDDINGS] != new[EMBEDDINGS]).any(1).nonzero()[:, 0].tolist() == [1]
    assert Reference(tmp_path / "fixed").model.config.tie_word_embeddings


def test_a_fix_is_done_again_only_for_fresh_or_another_seed(cli, wiped_run):
    first = cli.json("fix", wiped_run)
    assert cli.json("fix", wiped_run)["created"] == first["created"]
    fresh = cli.json("fix", wiped_run, "--fresh")
    assert fresh["created"] > first["created"] and fresh["tokens"] == first["tokens"] != []
    assert cli.json("fix", wiped_run, "--seed", 1)["tokens"] != first["tokens"]


def test_kept_text_is_trained_on(cli, wiped_run, tmp_path):
    (tmp_path / "own.txt").write_text("the old woman had a new house and a good woman came " * 20)
    [plain], [kept] = (
        cli.json("fix", wiped_run, *options)["tokens"]
        for options in ((), ("--keep", tmp_path / "own.txt"))
    )
    assert kept["after"] != plain["after"]
    assert kept["after"]["distance"] < kept["before"]["distance"]
