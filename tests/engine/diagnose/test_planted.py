"""Faults planted in real models, with plain transformers."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.helpers import GPT2, PYTHIA, SMOL

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
NO_SVM = ("--strategy", "exhaustive")


@pytest.fixture(autouse=True)
def short_stop_check(monkeypatch):
    """Long enough for a sound SmolLM2 to end its answers."""
    monkeypatch.setattr("glitchprober.engine.diagnose.stopping.REPLY_TOKENS", 20)


@pytest.fixture
def one_confirmation(monkeypatch):
    monkeypatch.setattr("glitchprober.engine.probes.control.CONFIRMATIONS", 1)


class Patient:
    def __init__(self, name, untie=False):
        torch.manual_seed(0)
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        if untie:
            self.model.lm_head.weight = torch.nn.Parameter(self.outputs.clone())
            self.model.config.tie_word_embeddings = False

    @property
    def inputs(self):
        return self.model.get_input_embeddings().weight.data

    @property
    def outputs(self):
        return self.model.get_output_embeddings().weight.data

    def id(self, text):
        [token] = self.tokenizer.encode(text)
        return token

    def scan(self, cli, folder, texts):
        """The findings by kind, and every export row by its text."""
        self.model.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)
        summary = cli.json(
            "scan", folder, "--ids", ",".join(str(self.id(t)) for t in texts), *NO_SVM
        )
        rows = {row["text"]: row for row in cli.rows(summary["run"])}
        return {finding["kind"]: finding for finding in summary["findings"]}, rows


def test_each_kind_of_damage_gets_its_cause(cli, tmp_path):
    smol = Patient(SMOL, untie=True)
    inputs, outputs, mean = smol.inputs, smol.outputs, smol.inputs.mean(0)
    for token in map(smol.id, (" Lisbon", " Nairobi")):
        outputs[token] = outputs[token].lerp(mean, 0.65)
    inputs[smol.id(" trumpet")] = torch.randn_like(mean) * inputs.std()
    inputs[smol.id(" lantern")] = outputs[smol.id(" lantern")] = mean
    inputs[smol.id(" harvest")] = outputs[smol.id(" harvest")] = inputs[smol.id(" blanket")].clone()
    noise = mean + torch.randn_like(mean) * inputs.std(0)
    inputs[smol.id(" cabinet")] = outputs[smol.id(" cabinet")] = noise
    outputs[smol.id(" velvet"), 3] = torch.nan
    smol.model.config.eos_token_id = smol.model.generation_config.eos_token_id = 0
    expected = {
        " Lisbon": "unspeakable",
        " Nairobi": "unspeakable",
        " trumpet": "unreadable",
        " lantern": "untrained",
        " harvest": "untrained",
        " velvet": "non-finite",
        " blanket": None,
        '",': None,
    }
    findings, rows = smol.scan(cli, tmp_path / "model", [*expected, " cabinet"])
    assert {text: rows[text]["cause"] for text in expected} == expected
    assert (rows[" Lisbon"]["failed"], rows['",']["verdict"]) == (False, "fragile")
    assert rows[" Lisbon"]["probability"] < 0.01 < rows['",']["text_probability"]
    assert rows[" cabinet"]["cause"] == "intrusive"  # noise, which the model can copy
    assert list(findings) == ["non-finite", "intrusive-token", "stop-id-mismatch", "broken-tokens"]
    assert findings["non-finite"]["ids"] == [smol.id(" velvet")]
    assert findings["stop-id-mismatch"]["ids"] == [2]
    assert "eos_token_id to 2" in findings["stop-id-mismatch"]["advice"]


@pytest.mark.usefixtures("one_confirmation")
def test_a_chat_model_that_cannot_write_its_stop_token_never_stops(cli, tmp_path):
    smol = Patient(SMOL, untie=True)
    smol.outputs[2] = smol.outputs.mean(0)
    findings, rows = smol.scan(cli, tmp_path / "model", [" the"])
    assert (findings["never-stops"]["severity"], findings["never-stops"]["ids"]) == ("error", [2])
    assert (rows["<|im_end|>"]["verdict"], rows["<|im_end|>"]["cause"]) == (
        "untestable",
        "unspeakable",
    )
    assert "stop-id-mismatch" not in findings


@pytest.mark.usefixtures("one_confirmation")
def test_rows_that_take_over_are_named_and_no_word_is_blamed(cli, tmp_path):
    gpt2, words = Patient(GPT2), [" house", " running", " Paris"]
    gpt2.tokenizer.add_special_tokens({"additional_special_tokens": ["<a>", "<b>", "<c>"]})
    gpt2.model.resize_token_embeddings(len(gpt2.tokenizer), mean_resizing=False)
    written = int(gpt2.model(torch.tensor([[464, 2156]])).logits[0, -1].argmax())
    # One of the words that intruders are measured against, and stronger than any of them.
    closed = gpt2.id(" closed")
    gpt2.outputs[closed] = -gpt2.outputs.mean(0)
    findings, rows = gpt2.scan(cli, tmp_path / "model", words)
    assert {written, closed} <= set(findings["intrusive-token"]["ids"])
    assert set(findings["broken-tokens"]["ids"]) <= {closed, 50257, 50258, 50259}
    assert [rows[word]["verdict"] for word in words] == ["normal"] * 3


def test_other_scripts_and_closing_brackets_are_not_broken(cli):
    tokenizer = AutoTokenizer.from_pretrained(PYTHIA)
    texts = ["ουν", "вер", "イン", "引", "า", "ు", "}}+", "})$.", "nsylvania"]  # noqa: RUF001
    ids = [token for text in texts for token in tokenizer.encode(text)]
    result = cli("scan", PYTHIA, "--ids", ",".join(map(str, ids)), *NO_SVM, "--json")
    summary = json.loads(result.out)
    assert len(ids) == len(texts)
    assert (summary["counts"]["glitch"], summary["counts"]["fragile"] > 6) == (0, True)
    [finding] = summary["findings"]
    assert [tokenizer.decode(token) for token in finding["ids"]] == ["<|padding|>"]
