import json

import pytest
import torch

from glitchprober.engine.detect import launch
from glitchprober.engine.model.shared_head import SharedRows
from glitchprober.engine.runs.folder import Run
from tests import tiny
from tests.helpers import EMBEDDINGS, SMALL_BLOCKS, change_weights
from tests.reference import Reference


def column(rows, name):
    return [row[name] for row in rows]


def test_every_verdict_is_that_of_plain_generation(cli, copier, finished_run):
    summary, rows = cli.json("resume", finished_run), cli.rows(finished_run)
    reference = Reference(copier.folder)
    ids = [row["id"] for row in rows if row["verdict"] != "untestable"]
    failing = [i for i, f in zip(ids, reference.failed(summary["probe"], ids), strict=True) if f]
    opinions = zip(*(reference.failed(p, failing) for p in summary["confirmation"]), strict=True)
    expected = dict.fromkeys(ids, "normal")
    expected |= {
        i: "glitch" if all(o) else "fragile" for i, o in zip(failing, opinions, strict=True)
    }
    assert {i: rows[i]["verdict"] for i in ids} == expected
    assert len(summary["confirmation"]) >= 2
    assert {expected[i] for i in copier.fragile} == {"fragile"}
    assert [row["id"] for row in rows if row["undertrained"]] == copier.untrained


def test_the_summary_measures_each_svm_outside_the_sample(cli, finished_run):
    summary, rows = cli.json("resume", finished_run), cli.rows(finished_run)
    blocks = Run(finished_run).manifest.blocks
    outside = [rows[i] for block in blocks if block.stage == "screen" for i in block.ids]
    found = sum(row["failed"] and row["score"] > 0 for row in outside)
    assert list(summary["classifier"]) == ["extended", "no-logprob", "paper"]
    held_out = summary["classifier"]["extended"]["held_out"]
    assert held_out["recall"] == found / sum(column(outside, "failed")) > 0.8
    assert held_out["precision"] == found / sum(row["score"] > 0 for row in outside) > 0.5


def test_the_paper_strategy_tests_the_sample_and_what_the_svm_flags(cli, copier, finished_run):
    summary = cli.json("scan", copier.folder, "--strategy", "paper", *SMALL_BLOCKS)
    blocks = Run(finished_run.with_name(summary["run"].rpartition("/")[2])).manifest.blocks
    sample = {i for block in blocks if block.stage == "sample" for i in block.ids}
    assert summary["counts"]["unchecked"] > 0
    for row, whole in zip(cli.rows(summary["run"]), cli.rows(finished_run), strict=True):
        if whole["failed"] is not None:
            is_tested = row["id"] in sample or row["score"] > 0
            assert row["verdict"] == (whole["verdict"] if is_tested else "unchecked")


def test_exhaustive_finds_the_same_without_a_classifier(cli, copier, finished_run):
    rows = cli.rows(cli.json("scan", copier.folder, "--strategy", "exhaustive")["run"])
    assert column(rows, "verdict") == column(cli.rows(finished_run), "verdict")
    assert set(column(rows, "score")) == {None}


def test_ids_narrows_the_scan_and_untestable_wins_over_unchecked(cli, copier):
    rows = cli.rows(cli.json("scan", copier.folder, "--ids", "300-309,1,70")["run"])
    assert [row["id"] for row in rows if row["failed"] is not None] == [70, *range(300, 310)]
    assert (rows[0]["verdict"], rows[1]["reason"]) == ("untestable", "control")
    assert (rows[-1]["reason"], rows[71]["verdict"]) == ("padding", "unchecked")


def test_a_scan_of_no_testable_token_finishes(cli, copier):
    assert cli.json("scan", copier.folder, "--ids", "0-1")["counts"]["normal"] == 0


@pytest.mark.parametrize("strategy", ["full", "paper"])
@pytest.mark.parametrize(
    ("options", "why"),
    [
        (("--ids", "300-399"), "too small for 75 PCA components"),
        (("--ids", "66-91", "--sample-rate", "0.5", "--components", "2"), "0 of the 13"),
    ],
)
def test_without_a_classifier_the_scan_goes_on_and_says_why(cli, copier, strategy, options, why):
    summary = cli.json("scan", copier.folder, "--strategy", strategy, *options)
    first, last = map(int, options[1].split("-"))
    assert why in summary["no_classifier"]
    assert None not in column(cli.rows(summary["run"])[first : last + 1], "failed")


def test_a_model_that_repeats_nothing_stops_at_the_control_check(cli, tokenizer, tmp_path):
    tiny.random_model(tmp_path / "random", tokenizer)
    message = cli.refusal("scan", tmp_path / "random")
    assert "passes 0 of 100 common words" in message
    assert "No built-in probe fits" in message
    assert cli.json("runs") == []

    result = cli("scan", tmp_path / "random", "--skip-control")
    assert "passes 0% of common words" in result.out
    assert cli.json("runs")[0]["counts"]["glitch"] == 0  # no fit confirmation probe


def test_an_unfit_probe_is_refused_with_one_that_fits(cli, copier):
    assert "Use --probe echo" in cli.refusal("scan", copier.folder, "--probe", "paper-literal")


def test_a_users_probe_is_identified_by_its_content(cli, copier, tmp_path):
    file, runs = tmp_path / "mine.toml", []
    for template in ("{token}", "{token}", "a {token}"):
        file.write_text(f'template = "{template}"\nmax_new_tokens = 1')
        summary = cli.json("scan", copier.folder, "--probe", file, "--skip-control", "--ids", "70")
        runs.append(summary["run"])
    assert (summary["probe"]["name"], summary["probe"]["tail_ids"]) == ("mine", [])
    assert runs[0] == runs[1] != runs[2]


def test_tokens_beyond_the_matrix_are_reported_and_not_run(cli, tokenizer, tmp_path):
    rows = len(tokenizer) - 3
    tiny.random_model(tmp_path / "short", tokenizer, rows=rows)
    summary = cli.json("scan", tmp_path / "short", "--skip-control")
    assert column(cli.rows(summary["run"]), "id") == list(range(rows))
    [finding] = [found for found in summary["findings"] if found["kind"] == "ids-beyond-matrix"]
    assert (finding["severity"], finding["ids"]) == ("warning", [rows, rows + 1, rows + 2])


def test_zero_and_identical_rows_are_undertrained_with_finite_scores(cli, copier, own_copier):
    def spoil(weights):
        weights[EMBEDDINGS][copier.untrained[:4]] = 0
        weights[EMBEDDINGS][copier.untrained[4:]] = weights[EMBEDDINGS][70] * 1.5

    change_weights(own_copier, spoil)
    rows = cli.rows(cli.json("scan", own_copier, *SMALL_BLOCKS)["run"])
    assert all(rows[i]["undertrained"] and rows[i]["failed"] for i in copier.untrained)
    assert all(row["score"] is not None for row in rows if row["failed"] is not None)


def test_an_unreachable_token_is_tested_by_id(cli, copier, own_copier):
    file = own_copier / "tokenizer.json"
    data = json.loads(file.read_text())
    [token] = copier.tokenizer.encode(" people")
    data["model"]["merges"] = [m for m in data["model"]["merges"] if "".join(m) != "Ġpeople"]
    file.write_text(json.dumps(data))
    row = cli.rows(cli.json("scan", own_copier, "--ids", token)["run"])[token]
    assert (row["unreachable"], row["verdict"]) == (True, "normal")


def test_sampling_and_penalties_in_the_generation_config_are_ignored(cli, own_copier, finished_run):
    config = {"do_sample": True, "temperature": 9.0, "repetition_penalty": 9.0, "eos_token_id": 0}
    (own_copier / "generation_config.json").write_text(json.dumps(config))
    rows = cli.rows(cli.json("scan", own_copier)["run"])
    assert column(rows, "reply") == column(cli.rows(finished_run), "reply")


def test_running_out_of_memory_halves_the_batch(cli, copier, finished_run, monkeypatch):
    advance = SharedRows.advance

    def cramped(self, ids):
        if len(ids) > 20:
            raise torch.OutOfMemoryError
        return advance(self, ids)

    monkeypatch.setattr(SharedRows, "advance", cramped)
    rows = cli.rows(cli.json("scan", copier.folder)["run"])
    assert column(rows, "verdict") == column(cli.rows(finished_run), "verdict")


def test_a_scan_takes_over_the_checks_of_the_same_weights_alone(
    cli, copier, own_copier, monkeypatch
):
    made, make = [], launch.make_checks
    monkeypatch.setattr(launch, "make_checks", lambda *given: made.append(1) or make(*given))

    def scan(*options):
        made.clear()
        summary = cli.json("scan", own_copier, "--ids", *options)
        found = [(finding["kind"], finding["ids"]) for finding in summary["findings"]]
        return bool(made), [found, *(summary[key] for key in ("control", "counts", "notes"))]

    ids = f"{copier.untrained[0]},300-310"
    assert scan("300")[0]
    (was_checked, lent), (is_checked, own) = scan(ids), scan(ids, "--fresh")
    assert (was_checked, is_checked, lent) == (False, True, own)
    assert scan("300", "--dtype", "bfloat16")[0]
    change_weights(own_copier, lambda weights: weights[EMBEDDINGS][300].zero_())
    assert scan("301")[0]
