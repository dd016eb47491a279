"""What only a CUDA card runs, against plain transformers."""

import pytest
import torch
from accelerate import dispatch_model
from transformers import AutoModelForCausalLM

from glitchprober.engine.model import hardware, loading
from glitchprober.engine.model.kernels import fused
from glitchprober.engine.model.shared_head import SharedHead
from tests import tiny
from tests.helpers import SMALL_BLOCKS, load

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA card")


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(("kind", "width"), [("llama", 128), ("gemma", 256), ("qwen2", 80)])
def test_fused_kernels_round_no_worse_than_the_stock_model(
    tmp_path, tokenizer, monkeypatch, kind, width, dtype
):
    exact = tiny.random_model(tmp_path, tokenizer, kind, head_dim=width, initializer_range=0.1)
    model = load(tmp_path, dtype=dtype)
    stock = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=dtype, device_map="cuda")
    kernels, used = fused.triton_for(model.embeddings), set()
    for name in ("gated", "rotary", "attention"):
        kernel = getattr(kernels, name)
        monkeypatch.setattr(kernels, name, lambda *a, k=kernel: used.add(k) or k(*a))

    ids = torch.randint(len(tokenizer), (37, 80), generator=torch.Generator().manual_seed(0))
    ids[:, :70] = ids[0, :70]
    rows = SharedHead(model.module, ids[0, :70].tolist()).start(37)
    rows.advance(ids[:, 70:79].cuda())
    [rows] = rows.join([rows], room=1)
    ours = rows.advance(ids[:, 79:].cuda())
    expected, theirs = exact.eval()(ids).logits[:, -1], stock(ids.cuda()).logits[:, -1]
    assert (ours.cpu() - expected).norm() < 1.3 * (theirs.cpu() - expected).norm()
    assert len(used) == 3


def test_verdicts_are_those_of_the_cpu(cli, copier, monkeypatch):
    def verdicts(*options):
        summary = cli.json("scan", copier.folder, *SMALL_BLOCKS, "--fresh", *options)
        controls = [control["passed"] for control in summary["control"]]
        return controls + [row["verdict"] for row in cli.rows(summary["run"])]

    expected = verdicts("--device", "cpu")
    assert verdicts("--device", "cuda") == expected
    rounded = verdicts("--dtype", "bfloat16")
    assert sum(a != b for a, b in zip(rounded, expected, strict=True)) < 10
    monkeypatch.setattr(fused, "_triton", lambda _: None)  # as on a machine without a C compiler
    assert verdicts("--device", "cuda") == expected


def test_max_memory_caps_the_card(copier):
    try:
        model = load(copier.folder, max_memory="2GB")
        assert model.free_memory() < 2e9
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(2_000_000_000, dtype=torch.uint8, device=model.device)
    finally:
        hardware.set_limits([torch.device("cuda", 0)], None)


@pytest.mark.parametrize("method", ["embedding", "activation"])
def test_a_model_on_two_devices_is_scanned_and_fixed(
    cli, copier, finished_run, monkeypatch, method
):
    """The CPU stands in for a second card."""
    places = {"model.embed_tokens": "cpu", "model.layers.0": "cpu", "model.rotary_emb": "cpu"}
    places |= {"model.layers.1": 0, "model.norm": 0, "lm_head": 0}
    speed_up = loading.lay_out_weights
    monkeypatch.setattr(
        loading,
        "lay_out_weights",
        lambda module: speed_up(dispatch_model(module, places, main_device="cpu")),
    )
    run = cli.json("scan", copier.folder, *SMALL_BLOCKS, "--fresh", "--device", "cpu")
    assert run["forward"] == "shared-head"
    ours, expected = ([row["verdict"] for row in cli.rows(r)] for r in (run["run"], finished_run))
    assert ours == expected
    assert cli.json("fix", run["run"], "--method", method)["patched"]


def test_two_workers_share_a_card(cli, copier, finished_run):
    command = ("scan", copier.folder, "--block-size", "2", "--device", "cuda:0", "--gpus", "2")
    ours, expected = (cli.rows(run) for run in (cli.json(*command)["run"], finished_run))
    assert [row["verdict"] for row in ours] == [row["verdict"] for row in expected]
