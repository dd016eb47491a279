"""The engine against plain transformers and a TransformerBridge, on real weights."""

import numpy as np
import pytest
import torch
from transformer_lens.model_bridge import TransformerBridge

from glitchprober.engine.detect.features import HOOK_NAMES, FeatureReader, available_features
from glitchprober.engine.model.hook_points import HookPoints
from glitchprober.engine.model.shared_head import SharedHead
from glitchprober.engine.model.tokens import read_vocabulary
from glitchprober.engine.probes.decoding import Decoder
from glitchprober.engine.probes.prompts import compile_probe
from glitchprober.profiles.probe import CONFIRMATION_PROBES, load_probe
from tests.helpers import GPT2, REAL_MODELS, finish, load
from tests.reference import Reference


@pytest.fixture(scope="module", params=REAL_MODELS)
def real(request):
    model = load(request.param, device="cpu")
    return request.param, model, read_vocabulary(model)


def test_failed_agrees_with_plain_generation(real, pytestconfig, record_property):
    name, model, vocabulary = real
    count, reference = pytestconfig.getoption("--agreement-tokens"), Reference(name, "sdpa")
    testable = np.flatnonzero(vocabulary.testable())
    ids = np.random.default_rng(7).choice(testable, count, replace=False).tolist()
    for probe_name in ("echo", "paper", "authors"):
        probe = compile_probe(load_probe(probe_name), model)
        model.forward.check(probe.head_ids, probe.longest)
        decoder = Decoder(model, vocabulary.texts, probe, model.forward.head(probe.head_ids))
        outcomes, expected = finish(decoder.test(ids)), reference.failed(probe.model_dump(), ids)
        agreeing = sum(
            outcomes[i].passed != failed for i, failed in zip(ids, expected, strict=True)
        )
        record_property(probe_name, f"{agreeing} of {count}; {sum(expected)} fail")
        assert (model.forward.path, agreeing >= 0.998 * count) == ("shared-head", True)


def test_features_match_a_transformer_bridge(real):
    name, model, _ = real
    probe, layers, seen = compile_probe(load_probe("echo"), model), [7, 10], {}
    points = HookPoints(model.module, layers)
    names = [name for kind in HOOK_NAMES for name in available_features(points, layers, kind)]
    prompts = torch.tensor([[*probe.head_ids, token, *probe.tail_ids] for token in (1000, 30000)])
    rows = SharedHead(model.module, probe.head_ids).start(2)
    FeatureReader(points, names, ["last", "token"], probe).read(
        lambda: rows.advance(prompts[:, len(probe.head_ids) :]),
        lambda view, name, values: seen.update({(view, name): values}),
    )
    bridge = TransformerBridge.boot_transformers(name, device="cpu")
    with torch.no_grad():
        _, cache = bridge.run_with_cache(prompts)

    assert len(seen) == 2 * len(layers) * (3 if "Smol" in name else 2)
    for (view, hook), values in seen.items():
        place = -1 if view == "last" else len(probe.head_ids)
        if hook.endswith("pattern"):
            expected = cache[hook][:, :, place].flatten(1)
        else:
            expected = cache[hook][:, place]
            expected = torch.nn.functional.silu(expected) if hook.endswith("pre") else expected
        # pythia's attention scores are in the thousands, where float32 rounding shows.
        assert (values - expected).norm() < (1e-2 if "pythia" in name else 1e-4) * expected.norm()


@pytest.mark.parametrize("probe_name", ["echo", *CONFIRMATION_PROBES])
def test_no_example_shows_the_answer_for_a_token(real, probe_name):
    _, model, vocabulary = real
    probe = compile_probe(load_probe(probe_name), model)
    for token in set(probe.head_ids) - set(vocabulary.reasons):
        text = vocabulary.texts[token]
        assert f"{probe.head_text[-1]}{text}{probe.tail_text}{text}" not in probe.head_text
    assert probe_name != "echo" or len(probe.tail_ids) <= 2


def test_a_reply_that_builds_a_character_from_several_tokens_matches():
    model = load(GPT2)
    texts = read_vocabulary(model).texts
    # gpt2 spells 語 in bytes. A token with that text must be judged on the whole character.
    spelling = model.tokenizer.encode("語")
    assert len(spelling) > 1
    spec = load_probe("echo").model_copy(update={"template": "語,語,語,語,語,語,語,語{token}"})
    comma = model.tokenizer.encode(",")[0]
    texts[comma] = "語"
    probe = compile_probe(spec, model)
    decoder = Decoder(model, texts, probe, SharedHead(model.module, probe.head_ids))
    outcome = finish(decoder.test([comma]))[comma]
    assert (outcome.passed, outcome.reply) == (True, "語")
