"""New rows written into checkpoints of many kinds, and read back by plain transformers."""

import json
import os

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from glitchprober.engine.data.keep import read_keep_files
from glitchprober.engine.errors import InputError
from glitchprober.engine.repair.embedding.patch import NewRows
from glitchprober.engine.repair.saving import open_checkpoint
from glitchprober.engine.runs.folder import Run
from tests import tiny
from tests.engine.model.test_architectures import ARCHITECTURES
from tests.helpers import EMBEDDINGS, change_weights, edit_json, load

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

IDS, PLAIN = [70, 300], torch.tensor([[5, 6, 7, 8]])
ROWS = torch.arange(128).view(2, 64) / 128
WRITTEN = 71  # its output row becomes zero
NEW_INPUTS = NewRows(torch.tensor(IDS), ROWS)
NEW_OUTPUTS = NewRows(torch.tensor([WRITTEN]), torch.zeros(1, 64))


def rewrite(source, folder):
    folder.mkdir()
    open_checkpoint(load(source, device="cpu")).write_rows(NEW_INPUTS, NEW_OUTPUTS, folder)
    changed = {file.name for file in folder.iterdir()}
    for file in source.iterdir():
        if file.name not in changed:
            (folder / file.name).write_bytes(file.read_bytes())
    return changed


@torch.no_grad()
def assert_only_the_rows_changed(before, after):
    layer = after.get_input_embeddings()
    rows = layer(torch.tensor(IDS)) / getattr(layer, "embed_scale", 1)
    torch.testing.assert_close(rows, ROWS)
    expected = before(PLAIN).logits.index_fill(2, torch.tensor(WRITTEN), 0)
    torch.testing.assert_close(after(PLAIN).logits, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("kind", ["llama", "gemma3", "gpt2", "gpt_neox", "opt", "bloom"])
def test_only_the_shards_with_the_rows_are_rewritten(tmp_path, tokenizer, kind, tied):
    source, saved = tmp_path / "source", tmp_path / "saved"
    shape = ARCHITECTURES[kind][1] | {"initializer_range": 0.2, "tie_word_embeddings": tied}
    model = tiny.random_model(source, tokenizer, kind, **shape).eval()
    (source / "model.safetensors").unlink()
    model.save_pretrained(source, max_shard_size="200KB")
    changed = rewrite(source, saved)
    assert len(changed) == (3 if tied else 2)  # a shard, the index and the config; or two shards
    assert_only_the_rows_changed(model, AutoModelForCausalLM.from_pretrained(saved))


def test_a_pickled_checkpoint_stays_one(tmp_path, tokenizer):
    model = tiny.random_model(tmp_path / "source", tokenizer, tie_word_embeddings=True)
    (tmp_path / "source" / "model.safetensors").unlink()
    torch.save(model.state_dict(), tmp_path / "source" / "pytorch_model.bin")
    assert rewrite(tmp_path / "source", tmp_path / "saved") == {"pytorch_model.bin", "config.json"}
    assert_only_the_rows_changed(model, AutoModelForCausalLM.from_pretrained(tmp_path / "saved"))


def test_quantized_tensors_stay_byte_for_byte(tmp_path, tokenizer):
    pytest.importorskip("bitsandbytes")
    source, saved = tmp_path / "source", tmp_path / "saved"
    tiny.random_model(source, tokenizer, intermediate_size=128, tie_word_embeddings=True)
    four_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    quantized = AutoModelForCausalLM.from_pretrained(source, quantization_config=four_bits)
    quantized.save_pretrained(source)
    rewrite(source, saved)
    old, new = (load_file(folder / "model.safetensors") for folder in (source, saved))
    assert torch.equal(NEW_OUTPUTS.written_into(old.pop(EMBEDDINGS)), new["lm_head.weight"])
    assert all(old[k].dtype == new[k].dtype and torch.equal(old[k], new[k]) for k in old)
    assert_only_the_rows_changed(*map(AutoModelForCausalLM.from_pretrained, (source, saved)))


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["q_proj"]},
        {"target_modules": ["q_proj", "embed_tokens", "lm_head"]},
        {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
        {"target_modules": ["q_proj"], "trainable_token_indices": [6, 70]},
    ],
)
def test_an_adapter_is_saved_as_an_adapter(tmp_path, tokenizer, options, tied):
    tiny.random_model(tmp_path / "base", tokenizer, tie_word_embeddings=tied)
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    adapted = peft.get_peft_model(base, peft.LoraConfig(r=2, task_type="CAUSAL_LM", **options))
    for weight in adapted.parameters():
        weight.data += weight.requires_grad * 0.1 * torch.randn_like(weight)
    adapted.save_pretrained(tmp_path / "lora")
    rewrite(tmp_path / "lora", tmp_path / "saved")
    for loader in (peft.AutoPeftModelForCausalLM, AutoModelForCausalLM):
        assert_only_the_rows_changed(adapted.eval(), loader.from_pretrained(tmp_path / "saved"))


def test_a_checkpoint_whose_rows_are_not_the_loaded_ones_is_refused(own_copier):
    model = load(own_copier)
    change_weights(own_copier, lambda w: w.update({EMBEDDINGS: (9 * w[EMBEDDINGS]).to(torch.int8)}))
    with pytest.raises(InputError, match="plain numbers"):
        open_checkpoint(model)


def test_a_saved_folder_keeps_what_the_model_does_not_load(
    cli, own_copier, wiped_token, tmp_path, monkeypatch
):
    monkeypatch.setattr("glitchprober.engine.repair.losses.WINDOWS", 2)
    extra = torch.arange(8.0).to(torch.float8_e4m3fn)
    change_weights(own_copier, lambda weights: weights.update({"mtp.fc.weight": extra}))
    edit_json(own_copier / "config.json", rope_theta=10000.0)
    (own_copier / "onnx").mkdir()
    for name in ("LICENSE", "README.md", "preprocessor_config.json", "onnx/model.onnx"):
        (own_copier / name).write_text("{}")
    token, saved = wiped_token, tmp_path / "saved"
    run = cli.json("scan", own_copier, "--ids", f"{token},300-340")["run"]
    umask = os.umask(0o027)
    result = cli("fix", run, "--ids", token, "--save", saved, "--json")
    os.umask(umask)
    assert (json.loads(result.out)["patched"], "left out: onnx" in result.err) == ([token], True)
    kept = {file.name for file in own_copier.iterdir()} - {"onnx", "model.safetensors"}
    assert {f.name for f in saved.iterdir()} == {*kept, "model.safetensors", "glitchprober.json"}
    assert all((saved / name).read_bytes() == (own_copier / name).read_bytes() for name in kept)
    assert {file.stat().st_mode & 0o777 for file in saved.iterdir()} == {0o640}
    old, new = (load_file(folder / "model.safetensors") for folder in (own_copier, saved))
    assert (old[EMBEDDINGS] != new[EMBEDDINGS]).any(1).nonzero()[:, 0].tolist() == [token]
    assert torch.equal(new["mtp.fc.weight"].view(torch.uint8), extra.view(torch.uint8))


def test_with_nothing_patched_nothing_is_saved(cli, copier, finished_run, tmp_path):
    options = ("--method", "split", "--ids", copier.untrained[0], "--save", tmp_path / "saved")
    assert "was not written" in cli.refusal("fix", finished_run, *options)
    assert not (tmp_path / "saved").exists()
    assert cli.json("runs")[0]["state"] == "finished"


def test_keep_files_are_read_as_check_reads_them(finished_run, tmp_path):
    chat = [{"role": "user", "content": "hi"}]
    lines = (json.dumps({"text": "caf\u00e9\nau lait"}), json.dumps({"messages": chat}))
    (tmp_path / "data.jsonl").write_text("\n".join(lines))
    texts = read_keep_files([tmp_path / "data.jsonl"], Run(finished_run))
    assert texts == ["café\nau lait", "<|turn|>user\nhi<|end|>"]
