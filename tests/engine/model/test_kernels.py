"""The fast kernels are checked against the stock model, and can be switched off."""

import pytest
import torch

from glitchprober.engine.model.kernels import fused, onednn


@pytest.fixture
def wrong_norm(monkeypatch):
    norm = fused._norm
    monkeypatch.setattr(fused, "_norm", lambda module, inputs: norm(module, inputs).roll(1, -1))


def verdicts(cli, run):
    return [row["verdict"] for row in cli.rows(run)]


def test_a_wrong_kernel_is_given_up_and_named(cli, copier, _finished_run, wrong_norm):
    result = cli("scan", copier.folder)
    assert (result.code, "The fast kernels are given up" in result.err) == (0, True)
    assert verdicts(cli, copier.folder) == verdicts(cli, _finished_run)


def test_stock_kernels_run_none_of_ours(cli, copier, _finished_run, wrong_norm, monkeypatch):
    monkeypatch.setattr(onednn, "linear", None)
    result = cli("scan", copier.folder, "--stock-kernels", "--strategy", "exhaustive")
    assert (result.code, "given up" in result.err) == (0, False)
    assert "copied-cache path" in result.out
    assert verdicts(cli, copier.folder) == verdicts(cli, _finished_run)


@pytest.mark.parametrize("positions", [1, 31, 32, 256])
@pytest.mark.parametrize("has_avx512", [False, True])
def test_a_product_is_torchs_whichever_kernel_makes_it(monkeypatch, positions, has_avx512):
    monkeypatch.setattr(onednn, "HAS_AVX512", has_avx512)
    torch.manual_seed(0)
    layer = torch.nn.Linear(256, 320).requires_grad_(False)
    inputs = torch.randn(1, positions, 256, requires_grad=True)
    ours, stock = onednn.linear(inputs, layer.weight, layer.bias), layer(inputs)
    slopes = [torch.autograd.grad(outputs.square().sum(), inputs) for outputs in (ours, stock)]
    torch.testing.assert_close((ours, slopes[0]), (stock, slopes[1]), atol=1e-4, rtol=1e-4)
