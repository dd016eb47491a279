import hashlib
import json
import os
import threading
import time
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import peft
import pytest
import torch
from huggingface_hub import file_download
from transformers import (
    AutoModelForCausalLM,
    BertConfig,
    BitsAndBytesConfig,
    T5Config,
    dynamic_module_utils,
)

from glitchprober.engine.model import hardware
from tests import tiny
from tests.forked import Forked
from tests.helpers import edit_json, load
from tests.llama_cpp import convert
from tests.reference import Reference


def edit_config(folder, **changes):
    edit_json(folder / "config.json", **changes)


@pytest.mark.parametrize("config", [BertConfig(), T5Config()], ids=["bert", "t5"])
def test_a_model_that_is_not_causal_is_refused(cli, tmp_path, home, config):
    config.save_pretrained(tmp_path / "model")
    assert "not a causal language model" in cli.refusal("scan", tmp_path / "model")
    assert not any((home / "runs").iterdir())


def test_a_model_that_cannot_fit_is_refused_before_its_weights_are_read(cli, own_copier):
    edit_config(own_copier, hidden_size=65536, intermediate_size=262144, num_hidden_layers=40)
    assert "2062.2B parameters and needs about" in cli.refusal("scan", own_copier)


def test_a_job_schedulers_memory_limit_counts(cli, copier, monkeypatch):
    monkeypatch.setattr(
        hardware, "_cgroup_limits", lambda name: [[10**8]] if "memory" in name else []
    )
    assert "needs about" in cli.refusal("scan", copier.folder, "--device", "cpu")


def test_max_memory_counts(cli, copier):
    assert "a higher --max-memory" in cli.refusal("scan", copier.folder, "--max-memory", "500M")
    assert "such as 24GB" in cli.refusal("scan", copier.folder, "--max-memory", "24")
    assert cli.json("scan", copier.folder, "--max-memory", "20 GB")["state"] == "finished"


def take_one_core():
    torch.set_num_threads(2)
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})


def test_threads_keep_to_the_cores_that_the_process_may_use(copier):
    process = Forked("scan", copier.folder, "--device", "cpu", "--ids", "70", prepare=take_one_core)
    assert "cpu (1 threads)" in process.result()[2]


def agrees_with_generate(cli, folder):
    """The run, and how many of its tokens fail."""
    summary = cli.json("scan", folder, "--ids", "300-499", "--skip-control", "--device", "cpu")
    rows = [row for row in cli.rows(summary["run"]) if row["failed"] is not None]
    expected = Reference(folder).failed(summary["probe"], [row["id"] for row in rows])
    assert sum(row["failed"] != failed for row, failed in zip(rows, expected, strict=True)) <= 1
    return summary["run"], sum(expected)


def test_a_lora_adapter_is_scanned_on_its_base(cli, own_copier, tmp_path):
    torch.manual_seed(0)
    lora = peft.LoraConfig(r=4, lora_alpha=16, target_modules="all-linear", init_lora_weights=False)
    adapted = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(own_copier), lora)
    adapted.save_pretrained(tmp_path / "lora")
    for file in own_copier.glob("tokenizer*"):
        (tmp_path / "lora" / file.name).write_bytes(file.read_bytes())
    run, failures = agrees_with_generate(cli, tmp_path / "lora")
    assert failures > agrees_with_generate(cli, own_copier)[1] + 5
    edit_config(own_copier, rms_norm_eps=1e-4)
    assert "has changed" in cli.refusal("fix", run, "--tokens", "failed")


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    ("options", "added"),
    [
        ({"target_modules": ["embed_tokens", "lm_head"]}, 0),
        ({"target_modules": ["embed_tokens"]}, 7),
        ({"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head"]}, 7),
        ({"target_modules": ["q_proj"], "trainable_token_indices": [70, 71]}, 7),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapters_own_rows_are_judged(tmp_path, tokenizer, options, added, tied):
    tiny.random_model(tmp_path / "base", tokenizer, tie_word_embeddings=tied)
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    base.resize_token_embeddings(base.config.vocab_size + added)
    adapted = peft.get_peft_model(base, peft.LoraConfig(r=2, **options)).eval()
    for weight in adapted.parameters():
        weight.data += weight.requires_grad * 0.1 * torch.randn_like(weight)
    adapted.save_pretrained(tmp_path / "lora")
    model, ids = load(tmp_path / "lora", device="cpu"), torch.arange(base.config.vocab_size)
    with torch.no_grad():
        torch.testing.assert_close(model.embeddings, adapted.get_input_embeddings()(ids))
        prompt = ids[None, [70, 5, -1, 71]]
        logits = model.module(prompt).logits
        torch.testing.assert_close(logits, adapted(prompt).logits, atol=1e-4, rtol=1e-4)


def test_a_quantized_checkpoint_is_scanned_as_it_is(cli, tmp_path, tokenizer):
    pytest.importorskip("bitsandbytes")
    folder = tmp_path / "model"
    tiny.random_model(folder, tokenizer, intermediate_size=128, tie_word_embeddings=True)
    four_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    AutoModelForCausalLM.from_pretrained(folder, quantization_config=four_bits).save_pretrained(
        folder
    )
    agrees_with_generate(cli, folder)


def keep_remote_code_in(folder):
    dynamic_module_utils.HF_MODULES_CACHE = folder


def test_remote_code_runs_only_when_asked(cli, own_copier, tmp_path):
    proof = tmp_path / "ran"
    (own_copier / "custom.py").write_text(
        f"open({str(proof)!r}, 'w').close()\n"
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class Config(LlamaConfig):\n    model_type = 'custom'\n"
        "class Model(LlamaForCausalLM):\n    config_class = Config\n"
    )
    classes = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    edit_config(own_copier, model_type="custom", auto_map=classes)
    assert "--trust-remote-code" in cli.refusal("scan", own_copier)
    assert not proof.exists()
    keep_code = partial(keep_remote_code_in, str(tmp_path / "modules"))
    code, _, err = Forked("scan", own_copier, "--trust-remote-code", prepare=keep_code).result()
    assert (code, proof.exists()) == (0, True), err


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        ("config.json", "no config.json"),
        ("model.safetensors", "Cannot load"),
        ("tokenizer.json", "oken"),
    ],
)
def test_a_folder_that_lacks_a_file_is_refused(cli, own_copier, file, cause):
    (own_copier / file).unlink()
    assert cause in cli.refusal("scan", own_copier)


def test_missing_weights_are_never_filled_with_random_ones(cli, own_copier):
    edit_config(own_copier, num_hidden_layers=3)
    assert "lacks weights" in cli.refusal("scan", own_copier)


def sha1(data):
    return hashlib.sha1(data).hexdigest()


class Hub(BaseHTTPRequestHandler):
    """Serves one folder as the model `tiny/copier`, the way huggingface.co does."""

    def do_GET(self):
        body = self.do_HEAD()
        breaks_off = self.server.is_flaky and self.path.endswith(".safetensors")
        self.wfile.write(body[: len(body) // 2] if breaks_off else body)

    def do_HEAD(self):
        folder, commit, path = self.server.folder, self.server.commit, self.path.split("?")[0]
        status, headers, body = 200, {"X-Repo-Commit": commit}, b""
        file = folder / path.rpartition("/")[2]
        if "tiny/gated" in path:
            status, headers = 401, {"X-Error-Code": "GatedRepo"}
        elif "tiny/busy" in path:
            status = 429
        elif "tiny/copier" not in path:
            status, headers = 404, {"X-Error-Code": "RepoNotFound"}
        elif "/tree/" in path:
            files = [{"path": f.name, "size": f.stat().st_size} for f in folder.iterdir()]
            body = json.dumps([f | {"type": "file", "oid": f["path"]} for f in files]).encode()
        elif "/api/" in path:
            files = [
                {"rfilename": f.name, "size": f.stat().st_size, "blobId": sha1(f.read_bytes())}
                for f in folder.iterdir()
            ]
            body = json.dumps({"id": "tiny/copier", "sha": commit, "siblings": files}).encode()
        elif file.is_file():
            body, headers["ETag"] = file.read_bytes(), sha1(file.read_bytes())
        else:
            status, headers["X-Error-Code"] = 404, "EntryNotFound"
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        return body

    def log_message(self, *_):
        pass


def retry_at_once():
    file_download.time = SimpleNamespace(**vars(time) | {"sleep": lambda _: None})


@pytest.fixture
def hub(copier, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.commit, server.is_flaky = Path(copier.folder), "a" * 40, False
        threading.Thread(target=server.serve_forever, daemon=True).start()

        def command(*arguments, **variables):
            variables |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
            variables |= {"HF_HOME": str(tmp_path / "hf"), "HF_HUB_CACHE": str(tmp_path / "cache")}
            return Forked(*arguments, prepare=retry_at_once, **variables).result()

        server.command = command
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("tiny/gated", "is gated"),
        ("tiny/unknown", "no such model"),
        ("tiny/busy:Q8_0", "limiting this machine's requests"),
        ("./a/b c", "neither a folder"),
    ],
)
def test_a_model_that_cannot_be_fetched_gets_one_message(hub, name, cause):
    code, out, err = hub.command("scan", name)
    assert (code, out, len(err.splitlines())) == (2, "", 1)
    assert cause in err


def test_a_download_is_scanned_offline_and_only_new_files_get_a_new_run(hub, own_copier):
    hub.folder = own_copier

    def run_of(*options, **variables):
        code, out, err = hub.command("scan", "tiny/copier", "--json", *options, **variables)
        assert code == 0, err
        return json.loads(out)["run"]

    first = run_of()
    assert run_of(HF_HUB_OFFLINE="1") == first
    (own_copier / "README.md").write_text("A new model card.")
    hub.commit = "b" * 40
    assert run_of() == first
    assert hub.command("export", "tiny/copier", HF_HUB_OFFLINE="1")[0] == 0
    edit_json(own_copier / "generation_config.json", max_length=9)
    hub.commit = "c" * 40
    assert (second := run_of()) != first
    hub.shutdown()
    hub.server_close()
    assert run_of("--fresh") == f"{second}-2"


def test_a_gguf_file_on_the_hub_is_chosen_by_its_name_or_its_kind(hub, copier, tmp_path):
    (folder := tmp_path / "repository").mkdir()
    hub.folder = folder
    for kind in ("F16", "Q8_0"):
        convert(copier.folder, folder / f"copier-{kind}.gguf", kind)
    assert "copier-F16.gguf, copier-Q8_0.gguf" in hub.command("scan", "tiny/copier")[2]
    options = ("--ids", "300", "--strategy", "exhaustive", "--json")
    first = json.loads(hub.command("scan", "tiny/copier:q8_0", *options)[1])
    assert (first["model"], first["counts"]["normal"]) == ("tiny/copier/copier-Q8_0.gguf", 1)
    assert first["run"] in hub.command("scan", first["model"], *options, HF_HUB_OFFLINE="1")[1]
    assert not list(tmp_path.glob("cache/**/copier-F16.gguf"))


def test_a_download_that_breaks_off_goes_on_with_the_same_command(hub):
    hub.is_flaky = True
    code, _, err = hub.command("scan", "tiny/copier")
    assert (code, "tiny/copier broke off" in err, "Traceback" in err) == (3, True, False)
    hub.is_flaky = False
    assert hub.command("scan", "tiny/copier")[0] == 0
