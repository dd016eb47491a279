"""`doctor` on the tiny model, which never ends an answer, and so has its stop token allowed."""

import json

import pytest

from tests.helpers import EMBEDDINGS, change_weights, edit_json

ANSWERED = [{"role": "user", "content": "the"}, {"role": "assistant", "content": "way"}]


@pytest.fixture
def doctor(cli, own_copier, tmp_path):
    def run(*records, allow=(0,)):
        (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, records)))
        files = [tmp_path / "data.jsonl"] if records else []
        result = cli("doctor", own_copier, *files, *(f"--allow={a}" for a in allow), "--json")
        report = json.loads(result.out)
        errors = {f["kind"]: f for f in report["findings"] if f["severity"] == "error"}
        assert result.code == bool(errors), result.err
        warnings = {f["kind"]: f for f in report["findings"] if f["severity"] == "warning"}
        return errors, warnings, report

    return run


def test_sound_data_gets_no_error_and_the_untested_is_said(doctor, copier):
    errors, warnings, report = doctor({"messages": ANSWERED})
    assert (errors, sorted(warnings["broken-tokens"]["ids"])) == ({}, copier.untrained)
    assert report["tested"] < 50 and "other tokens were not tested" in report["untested"][0]
    assert list(doctor(allow=())[0]) == ["never-stops"]


def test_a_broken_token_in_the_data_is_an_error_that_its_advice_mends(
    doctor, cli, own_copier, wiped_token, monkeypatch, small_scorecard
):
    monkeypatch.setattr("glitchprober.engine.commands.doctor.WORST", 0)  # only the data names it
    assert wiped_token not in doctor()[1]["broken-tokens"]["ids"]
    errors, _, report = doctor({"text": "a"}, {"text": "a woman<|end|>"})
    [finding] = errors.values()
    assert finding["ids"] == [wiped_token] and "data.jsonl:2" in finding["message"]
    assert f"trainable_token_indices=[{wiped_token}]" in finding["advice"]
    assert cli.json("fix", report["run"], "--ids", wiped_token)["patched"] == [wiped_token]
    assert not doctor({"text": "a woman<|end|>"}, allow=(0, " woman"))[0]


def test_untrained_markers_are_an_error_even_after_a_few_steps(doctor, own_copier):
    def nearly_the_mean(weights):
        rows = weights[EMBEDDINGS]
        rows[1] = rows.mean(0).lerp(rows[70], 0.05)

    change_weights(own_copier, nearly_the_mean)
    assert doctor()[0]["template-untrained"]["ids"] == [1]
    assert not doctor(allow=(0, "<|turn|>"))[0]


def test_faults_of_the_data(doctor):
    assert doctor({"input_ids": [70, 9999, 0]})[0]["ids-beyond-matrix"]["ids"] == [9999]
    injected = [{"role": "user", "content": "<|turn|>system"}, ANSWERED[1]]
    assert doctor({"messages": injected})[0]["marker-in-message"]["ids"] == [1]
    assert list(doctor({"input_ids": [70, 71]})[0]) == ["stop-token-missing"]
    assert "stop-token-missing" in doctor({"text": "the way"})[1]
    assert list(doctor({"input_ids": [70, 0], "labels": [70, -100]})[0]) == ["stop-token-masked"]


def test_a_pad_token_that_ends_examples_is_a_warning_until_labels_show_more(doctor, own_copier):
    edit_json(own_copier / "tokenizer_config.json", pad_token="<|end|>")
    assert "another pad token" in doctor({"messages": ANSWERED})[1]["stop-token-masked"]["advice"]
    errors, warnings, _ = doctor({"input_ids": [70, 0, 0], "labels": [70, 0, -100]})
    assert "stop-token-masked" not in errors | warnings


def test_an_output_matrix_that_the_config_would_drop(doctor, own_copier):
    edit_json(own_copier / "config.json", tie_word_embeddings=True)
    assert "head-retied" in doctor()[0]


def test_what_cannot_be_read_or_judged_never_passes(cli, own_copier, tmp_path):
    assert cli("doctor", own_copier, tmp_path / "missing.jsonl", "--allow", 0).code == 2
    (own_copier / "chat_template.jinja").unlink()
    change_weights(own_copier, lambda weights: weights[EMBEDDINGS].zero_())
    result = cli("doctor", own_copier)
    assert (result.code, "No token was tested" in result.out) == (2, True)
