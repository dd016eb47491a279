"""Planted drift, against the probabilities that plain transformers gives."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests.helpers import EMBEDDINGS, change_weights
from tests.reference import Reference

HEAD, SOME = "lm_head.weight", "300-340"


def compare(cli, *models):
    runs = [cli.json("scan", model, "--ids", SOME) for model in models[:2]]
    result = cli("compare", *(run["run"] for run in runs), *models[2:], "--json")
    return result.code, json.loads(result.out), runs[1]


@torch.no_grad()
def log_odds(folder, probe, token):
    prompt = torch.tensor([[*probe["head_ids"], token, *probe["tail_ids"]]])
    return float(Reference(folder).model(prompt).logits[0, -1].double().softmax(0)[token].logit())


@pytest.fixture
def words(copier):
    return copier.tokenizer.encode(" woman people money")


def test_drift_on_either_side_is_reported_and_restored(
    cli, copier, own_copier, words, tmp_path, small_scorecard
):
    read, written, raised = words

    def drift(weights):
        weights[HEAD] += 0.01 * torch.randn(weights[HEAD].shape, generator=torch.manual_seed(0))
        weights[EMBEDDINGS][read] = weights[EMBEDDINGS][read].lerp(weights[EMBEDDINGS][70], 0.6)
        weights[HEAD][written] *= 0.5
        weights[HEAD][raised] *= 1.5

    change_weights(own_copier, drift)
    code, found, run = compare(cli, copier.folder, own_copier)
    rows = {(row["id"], row["side"]): row for row in found["drifted"]}
    assert (code, set(rows)) == (1, {(read, "input"), (written, "output")})
    for (token, _), row in rows.items():
        before, after = (log_odds(f, run["probe"], token) for f in (copier.folder, own_copier))
        assert row["fall"] == pytest.approx(before - after, abs=1)
    assert (found["scripts"][0]["script"], found["scripts"][0]["lost"]) == ("Latin", 2)
    assert f"--from {copier.folder}" in found["findings"][0]["advice"]
    assert compare(cli, copier.folder, own_copier, f"--allow={read}", "--allow= people")[0] == 0

    cli.json("fix", run["run"], "--from", copier.folder, "--save", tmp_path / "fixed")
    assert compare(cli, copier.folder, tmp_path / "fixed")[1]["drifted"] == []


def test_a_shift_of_all_output_rows_is_no_drift(cli, copier, own_copier):
    change_weights(own_copier, lambda weights: weights[HEAD].sub_(weights[HEAD][300].clone()))
    code, found, _ = compare(cli, copier.folder, own_copier)
    assert (code, found["drifted"], found["drift_measured"]) == (0, [], True)


def test_an_output_row_that_became_its_input_row_is_named_so(cli, copier, own_copier, words):
    inputs = load_file(own_copier / "model.safetensors")[EMBEDDINGS]
    change_weights(own_copier, lambda weights: weights[HEAD][words[0]].copy_(inputs[words[0]]))
    [finding] = compare(cli, copier.folder, own_copier)[1]["findings"]
    assert (finding["kind"], finding["ids"]) == ("head-retied", words[:1])


def test_without_the_weights_it_says_what_it_leaves_out(cli, copier, own_copier, wiped_token):
    runs = [cli.json("scan", m, "--ids", wiped_token)["run"] for m in (copier.folder, own_copier)]
    shutil.rmtree(own_copier)
    result = cli("compare", *runs)
    assert (result.code, 'New (broken): " woman"' in result.out) == (1, True)
    assert "Drifted rows were not looked for. The weights of" in result.out
