"""The activation hooks against a plain rewrite of the MLP."""

import pytest
import torch
from torch.nn.functional import silu

from glitchprober.engine.model.hook_points import HookPoints
from glitchprober.engine.model.shared_head import SharedHead
from glitchprober.engine.repair.paper.neurons import Adjustment, NeuronPatch
from glitchprober.engine.repair.patch import PatchedHead
from glitchprober.engine.settings import FixSettings
from tests.helpers import load
from tests.reference import Reference

GLITCH, HEAD = 700, [40, 41, 42]
UP, DOWN = torch.arange(96) % 5 == 0, torch.arange(96) % 5 == 1


def logits_through_the_cache(model, settings, ids):
    names = ("blocks.1.mlp.hook_pre", "blocks.1.mlp.hook_pre_linear")
    adjustments = dict.fromkeys(names, Adjustment(UP, DOWN, beta=1.5, alpha=4))
    patch = NeuronPatch(model, [GLITCH], HookPoints(model.module, [1]), adjustments, settings)
    rows = PatchedHead(patch, lambda head: SharedHead(model.module, head), HEAD).start(1)
    return torch.cat([rows.advance(torch.tensor([[token]])) for token in ids])


@pytest.mark.parametrize(("always_on", "first"), [(False, len(HEAD) + 1), (True, 0)])
def test_algorithm_2_acts_from_the_glitch_token_onward(copier, always_on, first):
    ids, stock = [300, GLITCH, 301, 302], Reference(copier.folder).model
    mlp = stock.model.layers[1].mlp

    def adjusted(x):
        gate, data = silu(mlp.gate_proj(x)), mlp.up_proj(x)
        for values in (gate, data):
            values[:, first:, UP] += 1.5
            values[:, first:, DOWN] /= 4
        return mlp.down_proj(gate * data)

    with torch.no_grad():
        plain = stock(torch.tensor([HEAD + ids])).logits[0, len(HEAD) :]
        mlp.forward = adjusted
        expected = stock(torch.tensor([HEAD + ids])).logits[0, len(HEAD) :]
    actual = logits_through_the_cache(
        load(copier.folder, device="cpu"), FixSettings(always_on=always_on), ids
    )
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)
    assert torch.allclose(actual[0], plain[0], atol=1e-3) != always_on


def test_the_authors_variant_lowers_only_large_values_and_raises_magnitudes():
    adjustment = Adjustment(torch.tensor([1, 0, 0, 0]) > 0, torch.tensor([0, 1, 1, 0]) > 0, 0.5, 2)
    values = torch.tensor([-3.0, 4.0, 0.5, 7.0])
    assert adjustment.apply(values, FixSettings(variant="authors")).tolist() == [3.5, 2, 0.5, 7]
    assert adjustment.apply(values, FixSettings()).tolist() == [-2.5, 2, 0.25, 7]


def test_calibration_tokens_are_in_no_rate_and_given_constants_are_used(cli, finished_run):
    constants = ("--k1", "0", "--b1", "0", "--k2", "0", "--b2", "1")  # which change nothing
    card = cli.json("fix", finished_run, "--method", "activation", "--tokens", "failed", *constants)
    assert (card["parameters"]["beta gate"], card["parameters"]["alpha data"]) == (0, 1)
    assert (card["repair_rate"], card["normal_broken"]) == (0, 0)
    assert card["harm"]["loss_ratio"] == pytest.approx(1)
    rule = cli.json("fix", finished_run, "--method", "rule", "--tokens", "failed")
    assert (rule["parameters"]["beta gate"], rule["parameters"]["alpha data"]) == (1.5, 4)
    assert rule["calibration"] == card["calibration"]
    assert len(card["calibration"]) == len(card["patched"]) // 4
