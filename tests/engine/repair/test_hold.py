"""The measures of harm against plain transformers, and the steps that avoid it."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import normalize

from engine.model.kernels.onednn import keep_rounded_copies, rounding
from engine.repair import anchors, hold
from engine.repair.contexts import AFTER, BEFORE, Contexts
from engine.repair.patch import leading_rows
from tests.helpers import finish, load
from tests.reference import Reference

HEADS, TOKEN, OTHER = [[5, 6], [105, 106, 107, 108, 109]], 300, 301


@pytest.fixture
def model(copier):
    return load(copier.folder, device="cpu")


@torch.no_grad()
def test_harm_is_what_plain_transformers_shows(model, copier):
    ids = np.random.default_rng(0).integers(100, 290, (12, BEFORE + 1 + AFTER))
    ids[:, BEFORE] = TOKEN
    contexts = {TOKEN: Contexts(ids, np.ones(12, bool))}
    heads = [model.forward.head(head) for head in HEADS]
    held = finish(anchors.Anchors.of(model, heads, contexts, 12, AFTER))
    row = model.embeddings[TOKEN].lerp(model.embeddings[OTHER], 0.3)
    harm = finish(held.measure([TOKEN], row[None]))

    stock = Reference(copier.folder).model

    def logprobs(number, row):
        prompt = HEADS[number // anchors.GROUP % 2] + ids[number, :-1].tolist()
        inputs = stock.get_input_embeddings()(torch.tensor([prompt]))
        inputs[:, -AFTER] = row
        return stock(inputs_embeds=inputs).logits[0, -AFTER:].log_softmax(-1)

    old = torch.stack([logprobs(number, model.embeddings[TOKEN]) for number in range(12)])
    change = torch.stack([logprobs(number, row) for number in range(12)]) - old
    top = old.topk(anchors.TOP)
    roots = top.values.exp().sqrt()
    rise = -change.gather(-1, torch.from_numpy(ids[:, -AFTER:, None]))[..., 0]
    likely = (roots * change.gather(-1, top.indices).square()).sum(-1) / roots.sum(-1)
    expected = anchors.Harm(-(old.exp() * change).sum(-1), rise, likely + rise.relu().square())
    assert expected.square_sway[:, 0].mean() > 0.01
    for ours, theirs in zip(harm, expected, strict=True):
        torch.testing.assert_close(ours[0], theirs.mean(0), atol=1e-3, rtol=0.05)


@given(st.integers(0, 1000), st.lists(st.integers(1, 6), min_size=1, max_size=5))
def test_a_step_is_the_gradient_under_the_inverse_of_all_named_directions(seed, counts):
    random, width, both = torch.Generator().manual_seed(seed), 8, torch.arange(2)
    whitening = torch.diag(torch.rand(width, generator=random) + 0.5)
    ones = torch.ones(2)
    steps = hold.Hold(SimpleNamespace(), [1, 2], torch.zeros(2, width), ones, ones, whitening)
    named = [torch.randn(2, count, width, generator=random) for count in counts]
    for directions in named:
        steps._avoid(both, directions)
    steps._avoid(both[1:], torch.randn(1, 3, width, generator=random))  # the first token is done

    seen = normalize(torch.cat(named, 1)[0] @ whitening, dim=-1)
    inverse = torch.linalg.inv(torch.eye(width) + seen.T @ seen / hold.SLACK)
    gradient = torch.randn(1, 1, width, generator=random)
    expected = gradient @ whitening @ inverse @ whitening
    torch.testing.assert_close(steps.turn(both[:1], gradient), expected, atol=1e-4, rtol=1e-3)


@pytest.mark.skipif(not torch.cpu._is_avx512_bf16_supported(), reason="no bfloat16 on this CPU")
def test_rounded_copies_serve_only_passes_that_ask_and_give_a_close_gradient(model):
    head = model.forward.head(HEADS[0])

    def slope():
        rows = model.embeddings[100:108].clone().requires_grad_()
        with leading_rows(model, rows):
            logits = head.start(8).run(torch.arange(100, 140).view(8, 5), 1)
        return torch.autograd.grad(logits[..., 7].sum(), rows)[0]

    exact = slope()
    keep_rounded_copies(model.module, room=0)
    with rounding():
        assert torch.equal(slope(), exact)
    keep_rounded_copies(model.module, room=2**30)
    with rounding():
        assert 0 < (slope() - exact).norm() < 0.05 * exact.norm()
    assert torch.equal(slope(), exact)


def test_the_limit_on_sway_decides_on_a_trained_token(cli, copier, finished_run, monkeypatch):
    monkeypatch.setattr("engine.repair.embedding.harm_reason", lambda _: None)
    monkeypatch.setattr("engine.repair.embedding.CHECKS_TO_PASS", 0)
    monkeypatch.setattr("engine.repair.losses.WINDOWS", 1)
    monkeypatch.setattr("engine.repair.method.MEAN_NEXT_SLACK", 1e9)
    monkeypatch.setattr("engine.repair.method.TOTAL_COST_LIMIT", 1e9)
    command = ("fix", finished_run, "--tokens", "failed", "--ids", token := copier.fragile[0])
    [entry] = cli.json(*command, "--sway-limit", 0.001)["left_alone"]
    assert "may follow it move by" in entry["reason"]
    assert cli.json(*command, "--sway-limit", 10)["patched"] == [token]
