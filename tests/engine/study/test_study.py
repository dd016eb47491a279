from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import wasserstein_distance

from glitchprober.engine.runs.folder import Run
from glitchprober.engine.study.layers import suggest_layers, wasserstein
from tests.reference import Reference


@given(st.integers(0, 2**32 - 1), st.integers(1, 30))
def test_the_distance_is_scipys(seed, rows):
    left, right = np.random.default_rng(seed).normal(size=(2, rows, 3))
    expected = [wasserstein_distance(left[:, n], right[:, n]) for n in range(3)]
    assert wasserstein(torch.tensor(left), torch.tensor(right)).tolist() == pytest.approx(expected)


def test_suggested_layers_follow_the_distances_but_stop_short_of_the_last():
    assert suggest_layers({"gate": {n: n for n in range(32)}}, 32) == list(range(19, 29))
    assert suggest_layers({"gate": {n: 5 <= n < 15 for n in range(32)}}, 32) == list(range(5, 15))


def test_a_study_reads_the_stock_models_attention(cli, copier, finished_run):
    rows = cli.rows(finished_run)
    failed = [row["id"] for row in rows if row["failed"]]
    study = cli.json("study", finished_run, "--tokens", "8000")
    assert study["tokens"] == len(failed)
    assert all(set(by_layer) == {"0", "1"} for by_layer in study["distances"].values())

    probe, found = Run(finished_run).manifest.probe, study["histogram"]
    prompts = torch.tensor([[*probe.head_ids, token, *probe.tail_ids] for token in failed])
    patterns = Reference(copier.folder).model(prompts, output_attentions=True).attentions
    weights = patterns[found["layer"]][:, found["head"], -1].detach().numpy()
    assert np.abs(np.histogram(weights, 20, (0, 1))[0] - found["failed"]).sum() <= 2


def test_a_study_plots_and_its_profile_sets_the_next_runs_layers(
    cli, copier, finished_run, tmp_path
):
    result = cli("study", finished_run, "-o", tmp_path / "plots", "--save-profile")
    assert result.code == 0, result.err
    assert all(part in result.out for part in ("Wasserstein", "MLP gate in layer", "Suggested"))
    assert [p.read_bytes()[:4] for p in (tmp_path / "plots").iterdir()] == [b"\x89PNG"] * 2
    [profile] = (tmp_path / "config").glob("glitchprober/models/*.toml")
    text = "first_key_layer = 0\nlast_key_layer = 1\n" + profile.read_text().split("\n", 2)[2]
    profile.write_text(text)
    run = cli.json("scan", copier.folder, "--ids", "70")["run"]
    assert Run(Path(run)).manifest.key_layers == [0, 1]
    profile.write_text(text.replace("last_key_layer = 1", "last_key_layer = 2"))
    assert "must lie in 0 to 1" in cli.refusal("scan", copier.folder, "--ids", "71")


def test_a_run_without_failures_cannot_be_studied(cli, copier):
    assert "needs 4 failed" in cli.refusal(
        "study", cli.json("scan", copier.folder, "--ids", "70")["run"]
    )
