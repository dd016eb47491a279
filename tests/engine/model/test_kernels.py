"""The fast kernels are checked against the stock model, and can be switched off."""

import pytest
import torch

from glitchprober.engine.model.kernels import fused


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
    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", None)
    result = cli("scan", copier.folder, "--stock-kernels", "--strategy", "exhaustive")
    assert (result.code, "given up" in result.err) == (0, False)
    assert "copied-cache path" in result.out
    assert verdicts(cli, copier.folder) == verdicts(cli, _finished_run)
