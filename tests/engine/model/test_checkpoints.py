"""Checkpoints that are more than a plain text model: multimodal ones, and quantized ones."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from tests import tiny
from tests.helpers import change_weights, edit_json, load

TEXT = tiny.SHAPE | {"vocab_size": 768, "initializer_range": 0.2}
VISION = {"hidden_size": 32, "intermediate_size": 32}
QWEN_VISION = VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": 64}
SECTIONS = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
GEMMA_3N = {
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "activation_sparsity_pattern": [0.0] * 4,
    "vocab_size_per_layer_input": 768,
    "hidden_size_per_layer_input": 8,
    "laurel_rank": 4,
}
MULTIMODAL = {
    "mistral3": ({}, VISION | {"num_hidden_layers": 1, "num_attention_heads": 2}),
    "qwen2_5_vl": ({"rope_parameters": SECTIONS}, QWEN_VISION),
    "qwen3_vl": ({"rope_parameters": SECTIONS}, QWEN_VISION | {"deepstack_visual_indexes": [0]}),
    "glm4v": ({"rope_parameters": SECTIONS}, QWEN_VISION),
}


def require_same_logits(cli, folder, stock):
    model, prompt = load(folder), list(range(300, 320))
    model.forward.check(prompt[:15], len(prompt))
    ours = model.forward.head(prompt[:15]).start(2).advance(torch.tensor([prompt[15:]] * 2))
    theirs = stock.eval()(input_ids=torch.tensor([prompt] * 2)).logits[:, -1]
    torch.testing.assert_close(ours.cpu(), theirs, atol=2e-3, rtol=2e-3)
    summary = cli.json("scan", folder, "--ids", "300-303", "--skip-control")
    assert summary["counts"]["fragile"] == 4


@pytest.fixture(autouse=True)
def few_control_words(monkeypatch):
    monkeypatch.setattr("glitchprober.engine.probes.control.WORDS", 4)


@pytest.mark.parametrize("kind", MULTIMODAL)
def test_the_text_half_is_scanned(cli, tokenizer, tmp_path, kind):
    text, vision = MULTIMODAL[kind]
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, text_config=TEXT | text, vision_config=vision)
    stock = AutoModelForImageTextToText.from_config(config)
    stock.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    require_same_logits(cli, tmp_path, stock)


def test_gemma_3n_is_scanned_without_its_towers(cli, tokenizer, tmp_path):
    stock = tiny.random_model(tmp_path, tokenizer, "gemma3n_text", 768, **GEMMA_3N)

    def nest(weights):
        for key in list(weights):
            weights[key.replace("model.", "model.language_model.", 1)] = weights.pop(key)

    change_weights(tmp_path, nest)
    AutoConfig.for_model("gemma3n", text_config=stock.config.to_dict()).save_pretrained(tmp_path)
    require_same_logits(cli, tmp_path, stock)


def test_fp8_is_scanned_on_a_cpu_and_counted_at_its_real_size(cli, copier, own_copier):
    def to_fp8(weights):
        for key in [key for key in weights if key.endswith("proj.weight")]:
            scale = weights[key].abs().max() / 448
            weights[f"{key}_scale_inv"] = scale.expand(
                [n // 16 for n in weights[key].shape]
            ).clone()
            weights[key] = (weights[key] / scale).to(torch.float8_e4m3fn)

    change_weights(own_copier, to_fp8)
    fp8 = {"quant_method": "fp8", "weight_block_size": [16, 16], "activation_scheme": "dynamic"}
    edit_json(own_copier / "config.json", quantization_config=fp8, dtype="bfloat16")
    ids = f"{copier.untrained[0]},300-330"
    counts = cli.json("scan", own_copier, "--ids", ids, "--device", "cpu")["counts"]
    assert (counts["glitch"], counts["normal"] > 20) == (1, True)
    edit_json(own_copier / "config.json", vocab_size=10**9)
    assert "needs about 538" in cli.refusal("scan", own_copier, "--device", "cpu")
