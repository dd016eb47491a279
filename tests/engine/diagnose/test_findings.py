import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import pre_tokenizers

from glitchprober.engine.diagnose.noise import NoiseTest
from tests import tiny
from tests.helpers import EMBEDDINGS, change_weights, edit_json


def findings_of(cli, folder, *options, code=0):
    result = cli("scan", folder, "--json", *options)
    assert result.code == code, result.err
    return {finding["kind"]: finding for finding in json.loads(result.out)["findings"]}


def test_broken_tokens_are_the_default_of_the_other_commands(cli, copier, finished_run, tmp_path):
    rows = cli.rows(finished_run)
    broken = [row["id"] for row in rows if row["cause"]]
    assert set(broken) >= {*copier.untrained, *(r["id"] for r in rows if r["verdict"] == "glitch")}
    assert {rows[token]["cause"] for token in copier.untrained} == {"untrained"}
    assert set(broken).isdisjoint(copier.fragile)
    (tmp_path / "data.txt").write_text("the zorblax")
    result = cli("check", finished_run, tmp_path / "data.txt")
    assert (result.code, "1 hit of 1 token" in result.out) == (1, True)


def test_an_untrained_chat_marker_is_an_error_that_leads_the_summary(cli, own_copier, monkeypatch):
    monkeypatch.setattr("glitchprober.engine.diagnose.stopping.REPLY_TOKENS", 64)
    change_weights(own_copier, lambda weights: weights[EMBEDDINGS][1].zero_())
    conclusion, first_line, *_ = cli("scan", own_copier).out.splitlines()
    assert conclusion == "own-copier is in trouble: its chat template uses broken tokens."
    assert first_line.startswith("error (template-untrained)") and "<|turn|>" in first_line
    marker = cli.rows(own_copier)[1]
    assert (marker["verdict"], marker["cause"]) == ("untestable", "untrained")
    assert (marker["undertrained"], marker["role"]) == (True, "template")


def test_a_stop_token_is_not_blamed_for_a_marker_that_is_a_copy_of_it(cli, own_copier):
    change_weights(own_copier, lambda weights: weights[EMBEDDINGS][1].copy_(weights[EMBEDDINGS][0]))
    assert findings_of(cli, own_copier, "--ids", "70")["template-untrained"]["ids"] == [1]


def test_a_broken_pad_token_is_named_as_that(cli, own_copier):
    edit_json(own_copier / "tokenizer_config.json", pad_token="zorblax")
    change_weights(own_copier, lambda weights: weights[EMBEDDINGS][-8].zero_())
    finding = findings_of(cli, own_copier, "--ids", "70")["broken-tokens"]
    assert '"zorblax"' in finding["message"] and "the pad token" in finding["message"]


@pytest.mark.parametrize("matrix", [EMBEDDINGS, "lm_head.weight"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_non_finite_row_is_named_and_the_rest_is_scanned(
    cli, copier, own_copier, finished_run, matrix, value
):
    token = copier.untrained[0]
    change_weights(own_copier, lambda weights: weights[matrix][token, 5].fill_(value))
    assert findings_of(cli, own_copier)["non-finite"]["ids"] == [token]
    rows, healthy = cli.rows(own_copier), cli.rows(finished_run)
    assert rows[token]["cause"] == "non-finite"
    assert [row["failed"] for row in rows[:token]] == [row["failed"] for row in healthy[:token]]


def test_a_non_finite_layer_stops_the_scan_with_its_name(cli, own_copier):
    name = "model.layers.1.mlp.up_proj.weight"
    change_weights(own_copier, lambda weights: weights[name][0, 0].fill_(torch.nan))
    assert name in findings_of(cli, own_copier, code=2)["non-finite"]["message"]
    assert cli.json("runs") == []


def test_a_tokenizer_that_drops_spaces_is_blamed_and_the_weights_are_not(cli, own_copier):
    tokenizer = tiny.make_tokenizer()
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.save_pretrained(own_copier)
    assert list(findings_of(cli, own_copier, code=2)) == ["tokenizer-mismatch"]
    assert "Theoldharbour" in cli("scan", own_copier).err
    assert list(findings_of(cli, own_copier, "--skip-control")) == ["tokenizer-mismatch"]
    assert not any(row["cause"] or row["verdict"] == "glitch" for row in cli.rows(own_copier))


def test_a_stop_id_that_is_not_the_tokenizers_is_named_with_the_id_to_set(cli, own_copier):
    (own_copier / "chat_template.jinja").unlink()
    for name in ("config.json", "generation_config.json"):
        edit_json(own_copier / name, eos_token_id=1)
    finding = findings_of(cli, own_copier, "--ids", "70")["tokenizer-mismatch"]
    assert (finding["ids"], "set eos_token_id to 0" in finding["advice"]) == ([0, 1], True)


def test_a_pad_token_without_a_row_is_an_error(cli, tmp_path):
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    tiny.random_model(tmp_path / "short", tokenizer, rows=len(tokenizer) - 1)
    finding = findings_of(cli, tmp_path / "short", code=2)["ids-beyond-matrix"]
    assert (finding["severity"], finding["ids"]) == ("error", [tokenizer.pad_token_id])
    assert "the pad token" in finding["message"]


@given(st.integers(0, 1000), st.floats(1, 10), st.booleans())
def test_noise_stands_out_among_rows_with_structure(seed, size, around_mean):
    random = torch.Generator().manual_seed(seed)
    topics = torch.randn(20, 128, generator=random) * torch.logspace(0, -1, 128)
    rows = topics.repeat(20, 1) + 0.1 * torch.randn(400, 128, generator=random) + 0.3
    rows[:10] = torch.randn(10, 128, generator=random) * size / 20 + rows.mean(0) * around_mean
    noisy = NoiseTest(rows).noisy(list(range(400)))
    assert noisy.keys() <= set(range(10)) and len(noisy) >= 9
