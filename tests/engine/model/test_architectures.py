"""Replies and features on tiny random models, against plain transformers."""

import pytest
import torch

from engine.detect.features import FeatureReader, available_features
from engine.detect.prompts import compile_probe
from engine.model.decoding import Decoder
from engine.model.forward import PATHS, choose_path
from engine.model.hook_points import HookPoints
from engine.model.tokens import read_vocabulary
from profiles.probe import load_probe
from tests import tiny
from tests.helpers import finish, load
from tests.reference import Reference, repeats

SHARED, COPIED = "shared-head", "copied-cache"
WINDOW = {"sliding_window": 9}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
PLAIN = {"num_key_value_heads": ..., "head_dim": ...}
ARCHITECTURES = {
    "llama": (SHARED, {}),
    "mistral": (SHARED, WINDOW),
    "mixtral": (SHARED, EXPERTS),
    "qwen3": (SHARED, {}),
    "gemma2": (SHARED, WINDOW | {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 4}),
    "gpt_oss": (SHARED, WINDOW | EXPERTS),
    "phi3": (SHARED, {}),
    "gpt2": (SHARED, PLAIN),
    "gpt_neox": (SHARED, PLAIN),
    "opt": (SHARED, PLAIN | {"ffn_dim": 96, "word_embed_proj_dim": 64}),
    "gptj": (COPIED, PLAIN | {"rotary_dim": 8}),
    "bloom": (COPIED, PLAIN),
    "lfm2": (COPIED, {"layer_types": ["conv", "full_attention"]}),
}


@pytest.fixture(scope="module", params=ARCHITECTURES)
def case(request, tmp_path_factory, tokenizer):
    path, changes = ARCHITECTURES[request.param]
    folder = tmp_path_factory.mktemp(request.param)
    tiny.random_model(
        folder,
        tokenizer,
        request.param,
        initializer_range=0.2,
        tie_word_embeddings=False,
        **changes,
    )
    model = load(folder)
    return model, compile_probe(load_probe("authors"), model), path, Reference(folder)


def test_the_shared_head_runs_only_where_it_is_right(case):
    model, probe, path, _ = case
    assert choose_path(model.module, probe.head_ids, torch.arange(5, 45).view(2, 20)) == path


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
            lambda rows=rows: rows.advance(prompts[:, len(probe.head_ids) :]),
            lambda view, name, values, seen=seen: seen.append(values),
        )
        torch.testing.assert_close(seen, [stock[:, :, -1].flatten(1)], atol=1e-4, rtol=0)
    assert not any(module._forward_hooks for module in model.module.modules())
