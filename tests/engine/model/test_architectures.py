"""Replies and features on tiny random models, against plain transformers."""

import re
from functools import partial

import pytest
import torch

from glitchprober.engine.detect.features import FeatureReader, available_features
from glitchprober.engine.model.forward import PATHS
from glitchprober.engine.model.hook_points import HookPoints
from glitchprober.engine.model.kernels import onednn
from glitchprober.engine.model.tokens import read_vocabulary
from glitchprober.engine.probes import control
from glitchprober.engine.probes.decoding import Decoder
from glitchprober.engine.probes.prompts import compile_probe
from glitchprober.engine.repair import losses, scorecard
from glitchprober.engine.repair.patch import leading_rows
from glitchprober.engine.runs.fixes import FixPlan
from glitchprober.engine.settings import TrainingSettings
from glitchprober.profiles.probe import load_probe
from tests import tiny
from tests.helpers import finish, load
from tests.reference import Reference, repeats

SHARED, COPIED = "shared-head", "copied-cache"
WINDOW = {"sliding_window": 9}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
PLAIN = {"num_key_value_heads": ..., "head_dim": ...}
GEMMA3 = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}
LINEAR_ATTENTION = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
ARCHITECTURES = {
    "llama": (SHARED, {}),
    "mistral": (SHARED, WINDOW),
    "mixtral": (SHARED, EXPERTS),
    "llama3": (SHARED, {"kind": "llama", "rope_parameters": LLAMA3_ROPE}),
    "qwen2": (SHARED, {}),
    "qwen3": (SHARED, {}),
    "qwen3_moe": (
        SHARED,
        {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    ),
    "olmo": (SHARED, {"head_dim": ..., "clip_qkv": 2.0}),
    "olmo2": (SHARED, {"head_dim": ...}),
    "gemma": (SHARED, {}),
    "gemma3_text": (SHARED, GEMMA3),
    "gemma3": (SHARED, GEMMA3 | {"vision_config": VISION}),
    "gemma2": (SHARED, WINDOW | {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 4}),
    "gpt_oss": (SHARED, WINDOW | EXPERTS),
    "phi3": (SHARED, {}),
    "gpt2": (SHARED, PLAIN),
    "gpt_neox": (SHARED, PLAIN),
    "opt": (SHARED, PLAIN | {"ffn_dim": 96, "word_embed_proj_dim": 64}),
    "gptj": (COPIED, PLAIN | {"rotary_dim": 8}),
    "bloom": (COPIED, PLAIN),
    "lfm2": (COPIED, {"layer_types": ["conv", "full_attention"]}),
    "qwen3_5_text": (COPIED, LINEAR_ATTENTION),
}


@pytest.fixture(scope="module", params=ARCHITECTURES)
def case(request, tmp_path_factory, tokenizer):
    path, changes = ARCHITECTURES[request.param]
    folder = tmp_path_factory.mktemp(request.param)
    shape = {"kind": request.param, "initializer_range": 0.2, "tie_word_embeddings": False}
    tiny.random_model(folder, tokenizer, **shape | changes)
    model = load(folder)
    return model, compile_probe(load_probe("authors"), model), path, Reference(folder)


def test_the_shared_head_runs_only_where_it_is_right(case):
    model, probe, path, _ = case
    rest = torch.arange(5, 45, device=model.device).view(2, 20)
    assert model.forward.choose_path(probe.head_ids, rest) == path


def test_logits_and_gradients_are_the_stock_models(case, monkeypatch):
    model, probe, best, reference = case
    rest = torch.arange(5, 26).view(3, 7)
    prompts = torch.cat([torch.tensor([probe.head_ids] * 3), rest], 1)
    inputs = reference.model.get_input_embeddings()(prompts).detach().requires_grad_()
    stock = reference.model(inputs_embeds=inputs).logits[:, -1]
    slope = torch.autograd.grad(stock[:, 7].sum(), inputs)[0][:, -7]
    for path, least in {(best, 0), (best, 1 << 30), (COPIED, 0)}:
        monkeypatch.setattr(onednn, "LEAST_CONVOLVED", least)
        monkeypatch.setattr(onednn, "LEAST_WEIGHTS", least)
        head = PATHS[path](model.module, probe.head_ids)
        logits = head.start(3).advance(rest.to(model.device))
        torch.testing.assert_close(logits.cpu(), stock, atol=1e-3, rtol=1e-3)
        rows = inputs[:, -7].detach().to(model.device).requires_grad_()
        with leading_rows(model, rows):
            logits = head.start(3).run(rest.to(model.device), 1)
        [ours] = torch.autograd.grad(logits[..., 7].sum(), rows)
        assert (ours.cpu() - slope).norm() < 2e-3 * slope.norm()


def test_replies_are_those_of_generate(case):
    model, probe, best, reference = case
    vocabulary = read_vocabulary(model)
    # Single letters turn up in random replies at every step, so rows leave at different times.
    ids = [i for i, text in enumerate(vocabulary.texts) if len(text) == 1 and text.isalpha()]
    expected = dict(zip(ids, reference.replies(probe.model_dump(), ids), strict=True))
    for path in {best, COPIED}:
        decoder = Decoder(model, vocabulary.texts, probe, PATHS[path](model.module, probe.head_ids))
        decoder.batching = type(decoder.batching)(first_pass=7, open_rows=20)
        outcomes = finish(decoder.test(ids))
        assert {outcome.passed for outcome in outcomes.values()} == {True, False}
        for token, reply in expected.items():
            assert reply.startswith(outcomes[token].reply.rstrip("\ufffd"))
            assert outcomes[token].passed == repeats("contains", vocabulary.texts[token], reply)


def test_attention_features_are_the_stock_models_patterns(case):
    model, probe, best, reference = case
    prompts = torch.tensor([[*probe.head_ids, token, *probe.tail_ids] for token in (70, 300)])
    stock = reference.model(prompts, output_attentions=True).attentions[-1]
    points = HookPoints(model.module, [1])
    reader = FeatureReader(points, available_features(points, [1], "attention"), ["last"], probe)
    for path in {best, COPIED}:
        rows, seen = PATHS[path](model.module, probe.head_ids).start(2), []
        reader.read(
            lambda rows=rows: rows.advance(prompts[:, len(probe.head_ids) :].to(model.device)),
            lambda view, name, values, seen=seen: seen.append(values.cpu()),
        )
        torch.testing.assert_close(seen, [stock[:, :, -1].flatten(1)], atol=1e-4, rtol=0)
    assert not any(module._forward_hooks for module in model.module.modules())


def test_mlp_features_are_the_factors_of_the_stock_models_neurons(case):
    model, probe, _, reference = case
    prompts = torch.tensor([[*probe.head_ids, token, *probe.tail_ids] for token in (70, 300)])
    points = HookPoints(model.module, [1])
    names = [name for kind in ("gate", "data") for name in available_features(points, [1], kind)]
    outputs = r"\.1\.(mlp\.|feed_forward\.)?(down_proj|c_proj|dense_4h_to_h|fc2|fc_out|w2)$"
    layers = [m for name, m in reference.model.named_modules() if re.search(outputs, name)]
    assert bool(names) == bool(layers)  # a mixture of experts has neither
    stock, seen = [], []
    for layer in layers:
        with layer.register_forward_pre_hook(lambda _, inputs: stock.append(inputs[0])):
            reference.model(prompts)
        rows = model.forward.head(probe.head_ids).start(2)
        FeatureReader(points, names, ["last"], probe).read(
            partial(rows.advance, prompts[:, len(probe.head_ids) :].to(model.device)),
            lambda view, name, values: seen.append(values.cpu()),
        )
        neurons = stock[0].view(*prompts.shape, -1)[:, -1]
        torch.testing.assert_close(torch.stack(seen).prod(0), neurons, atol=1e-3, rtol=1e-3)


def test_a_scan_and_a_fix_need_no_profile(case, cli, monkeypatch):
    model, _, best, _ = case
    short = TrainingSettings(contexts=2, steps=3, positions=8, working_rate=1e-3)
    monkeypatch.setattr(
        "glitchprober.engine.commands.fix_request.FixPlan", partial(FixPlan, training=short)
    )
    monkeypatch.setattr("glitchprober.engine.repair.embedding.gate.refusal", lambda *_: None)
    monkeypatch.setattr(losses, "WINDOWS", 1)
    monkeypatch.setattr(scorecard, "real_texts", lambda _: {"prose": ["the way of the word " * 40]})
    monkeypatch.setattr(control, "WORDS", 4)
    options = ("--ids", "300-311", "--sample-rate", "0.5", "--components", "2", "--skip-control")
    summary = cli.json("scan", model.folder, *options)
    assert (summary["forward"], summary["counts"]["fragile"] > 8) == (best, True)
    card = cli.json("fix", summary["run"], "--tokens", "failed", "--ids", "300-301")
    failed = [row["id"] for row in cli.rows(summary["run"])[300:302] if row["failed"]]
    assert sorted(score["id"] for score in card["tokens"]) == card["patched"] == failed != []
    # A token that is its own teacher is at no distance from it, if both passes are right.
    assert all(score["before"]["distance"] < 0.01 for score in card["tokens"])
