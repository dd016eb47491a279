"""GGUF files, against llama.cpp itself."""

import json
import shutil
import subprocess
from importlib.resources import files

import gguf
import numpy as np
import pytest
import torch
from sentencepiece import SentencePieceProcessor

from glitchprober.engine.jobs.progress import Reporter
from glitchprober.engine.model.gguf.file import GgufFile
from glitchprober.engine.model.gguf.tokenizer import SPLITTINGS, read_tokenizer
from glitchprober.engine.model.source import models_at_hand
from glitchprober.engine.repair.embedding.patch import NewRows
from glitchprober.engine.repair.saving.gguf_file import write_gguf
from glitchprober.engine.steps import finish
from tests import tiny
from tests.helpers import change_weights, load
from tests.llama_cpp import LlamaServer, convert, needs_llama_cpp, quantize

EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
GEMMA = {"tie_word_embeddings": True, "sliding_window": 9}
YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0}
# The model's config, the file's own settings, and its own tensors.
CASES = {
    "llama 3.1": ({}, {}, {"rope_freqs.weight": torch.linspace(1, 8, 8)}),
    "mixtral": ({"kind": "mixtral", **EXPERTS}, {"rope.scaling.factor": 4.0}, {}),
    "qwen2": ({"kind": "qwen2"}, YARN | {"rope.scaling.original_context_length": 64}, {}),
    "qwen3": ({"kind": "qwen3", "head_dim": 32}, {}, {}),
    "qwen3 moe": ({"kind": "qwen3_moe", "moe_intermediate_size": 32, **EXPERTS}, {}, {}),
    "phi3": ({"kind": "phi3", "sliding_window": 9}, {}, {}),
    "gemma": ({"kind": "gemma", "tie_word_embeddings": True}, {}, {}),
    "gemma2": ({"kind": "gemma2", "attn_logit_softcapping": 2.0, **GEMMA}, {}, {}),
    "gemma3": (
        {"kind": "gemma3_text", "num_hidden_layers": 6, **GEMMA},
        {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0},
        {},
    ),
    "gpt2": ({"kind": "gpt2", "num_key_value_heads": ..., "head_dim": ...}, {}, {}),
}
TEXT = "It's IT'S 12345,  THE WayOut/in\n\n\tthat: élan $3.50 (of)+the 東京 <|turn|>and\r\n "


@pytest.fixture
def file(copier, tmp_path):
    return convert(copier.folder, tmp_path / "copier.gguf")


@needs_llama_cpp
@pytest.mark.parametrize("case", CASES)
def test_a_file_gives_llama_cpps_probabilities(case, tokenizer, tmp_path):
    changes, settings, tensors = CASES[case]
    model = tiny.random_model(tmp_path, tokenizer, initializer_range=0.2, **changes)
    with torch.no_grad():
        for weight in model.parameters():  # norms and biases start out all alike
            weight += 0.1 * torch.randn_like(weight) * (weight.ndim == 1)
    model.save_pretrained(tmp_path)
    prefix = case.split()[0].replace("mixtral", "llama")
    metadata = {f"{prefix}.{key}": value for key, value in settings.items()}
    path = convert(tmp_path, tmp_path / "model.gguf", "F32", metadata=metadata, tensors=tensors)
    prompt = list(range(300, 340))
    with LlamaServer(path, "--threads", 1, "--ctx-size", 256, "--flash-attn", "off") as server:
        [answer] = server.complete([prompt], 1, n_probs=20, logit_bias=[[300, 100]])
    theirs = {t["id"]: t["logprob"] for t in answer["completion_probabilities"][0]["top_logprobs"]}
    loaded = load(path)
    loaded.forward.check(prompt[:30], len(prompt))
    rest = torch.tensor([prompt[30:]], device=loaded.device)
    ours = loaded.forward.head(prompt[:30]).start(1).advance(rest)[0].log_softmax(0)
    assert loaded.forward.path == "shared-head"
    assert ours[list(theirs)].tolist() == pytest.approx(list(theirs.values()), abs=0.03)


def llama_cpp_ids(path, text):
    command = ["llama-tokenize", "--model", path, "--stdin", "--ids", "--no-escape"]
    return json.loads(subprocess.run(command, input=text.encode(), capture_output=True).stdout)


@needs_llama_cpp
def test_each_pre_tokenizer_splits_as_in_llama_cpp(copier, tmp_path):
    """In a vocabulary where any two bytes merge, so that every split shows."""
    alphabet = copier.tokenizer.convert_ids_to_tokens(range(2, 258))
    used = sorted(set("".join(copier.tokenizer.tokenize(TEXT))).intersection(alphabet))
    pairs = [(left, right) for left in used for right in used]
    tokens = ["<|end|>", "<|turn|>", *alphabet, *map("".join, pairs)]
    vocabulary = {
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [3, 3] + [1] * (len(tokens) - 2),
        "tokenizer.ggml.merges": list(map(" ".join, pairs)),
        "tokenizer.ggml.add_bos_token": None,
    }
    seen = set()
    for name in SPLITTINGS:
        path = convert(copier.folder, tmp_path / "pre.gguf", pre=name, metadata=vocabulary)
        ids = read_tokenizer(GgufFile(path)).encode(TEXT)
        assert ids == llama_cpp_ids(path, TEXT), name
        seen.add(tuple(ids))
    assert len(seen) > 5


@needs_llama_cpp
def test_sentencepiece_splits_as_in_llama_cpp(copier, tmp_path):
    real = SentencePieceProcessor(str(files("mistral_common") / "data" / "tokenizer.model.v1"))
    ids = range(real.vocab_size())
    vocabulary = {
        "model": "llama",
        "tokens": list(map(real.id_to_piece, ids)),
        "scores": list(map(real.get_score, ids)),
        "token_type": [2, 3, 3] + [6 if real.is_byte(index) else 1 for index in ids[3:]],
        "bos_token_id": 1,
        "eos_token_id": 2,
        **dict.fromkeys(["merges", "pre", "add_bos_token"]),
    }
    metadata = {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
    path = convert(copier.folder, tmp_path / "spm.gguf", metadata=metadata)
    tokenizer, text = read_tokenizer(GgufFile(path)), f"{TEXT}</s>again"
    assert tokenizer.encode(text) == llama_cpp_ids(path, text)
    assert tokenizer.decode(tokenizer.encode(TEXT)[1:]) == TEXT


def test_a_file_gets_the_verdicts_of_its_folder(cli, file, finished_run):
    summary = cli.json("scan", file, "--strategy", "exhaustive")
    fields = ("text", "verdict", "cause", "reason")
    ours, theirs = (
        [[row[field] for field in fields] for row in cli.rows(run)]
        for run in (summary["run"], finished_run)
    )
    assert ours == theirs
    assert "--save FILE.gguf" in summary["findings"][-1]["advice"]
    assert cli.json("compare", finished_run, file)["drifted"] == []
    assert cli.json("try", file.name, " woman")["original"]["passed"]
    assert "zorblax" in cli("doctor", file).out


@needs_llama_cpp
def test_a_split_file_is_one_model_by_any_of_its_parts(cli, file, tmp_path):
    (folder := tmp_path / "split").mkdir()
    command = ["llama-gguf-split", "--split-max-tensors", "8", file, folder / "copier"]
    subprocess.run(command, check=True, capture_output=True)
    parts = sorted(folder.iterdir())
    runs = {cli.json("scan", name, "--ids", "300-310")["run"] for name in (*parts[:2], folder)}
    assert (len(parts), len(runs)) == (3, 1)
    assert torch.equal(load(parts[0]).module.lm_head.weight, load(file).module.lm_head.weight)
    parts[2].unlink()
    assert parts[2].name in cli.refusal("scan", parts[0])


def test_an_ollama_model_is_found_by_its_name(cli, file, tmp_path, monkeypatch):
    store, digest = tmp_path / "ollama", "ab" * 32
    manifest = store / "manifests/registry.ollama.ai/library/copier/latest"
    manifest.parent.mkdir(parents=True)
    layer = {"mediaType": "application/vnd.ollama.image.model", "digest": f"sha256:{digest}"}
    manifest.write_text(json.dumps({"layers": [layer]}))
    (store / "blobs").mkdir()
    shutil.copy(file, store / "blobs" / f"sha256-{digest}")
    monkeypatch.setenv("OLLAMA_MODELS", str(store))
    monkeypatch.chdir(tmp_path)
    assert {"copier:latest", "copier.gguf"} <= set(models_at_hand())
    monkeypatch.chdir(store)
    summary = cli.json("scan", "copier", "--ids", "300-310")
    assert (summary["model"], summary["counts"]["normal"] > 5) == ("ollama:copier:latest", True)
    assert cli("export", "copier:latest").out == cli("export", summary["run"]).out != ""
    assert "ollama pull copier:7b" in cli.refusal("scan", "copier:7b")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-100], "cut short"),
        (lambda data: data[:3000], "cut short"),
        (lambda data: b"", "not a GGUF file"),
        (lambda data: b"<!doctype html>", "not a GGUF file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda data: data.replace(b"llama", b"lemur"), "architecture 'lemur'"),
        (lambda data: data.replace(b"gpt-2", b"gpt-9"), "'gpt-9' pre-tokenizer"),
        (lambda data: data.replace(b"rope.freq_base", b"rope.new_thing"), "rope.new_thing"),
        (lambda data: data.replace(b"blk.1.ffn_up", b"blk.1.ffn_xx"), "blk.1.ffn_xx"),
    ],
)
def test_a_bad_file_gets_one_message(cli, file, damage, cause):
    file.write_bytes(damage(file.read_bytes()))
    assert cause in cli.refusal("scan", file)


def widen(folder, times=4):
    """The same function at a width that K-quants take: zeros are added to each hidden state."""
    config = json.loads((folder / "config.json").read_text())
    width = config["hidden_size"]

    def pad(weights):
        for key, weight in weights.items():
            axis = 0 if weight.ndim == 1 or "o_proj" in key or "down_proj" in key else 1
            padded = torch.cat([weight, *[torch.zeros_like(weight)] * (times - 1)], axis)
            weights[key] = padded / times**0.5 if weight.ndim == 1 else padded

    change_weights(folder, pad)
    changes = {"hidden_size": times * width, "rms_norm_eps": config["rms_norm_eps"] / times}
    (folder / "config.json").write_text(json.dumps(config | changes))


@needs_llama_cpp
@pytest.mark.usefixtures("small_scorecard")
@pytest.mark.parametrize("kind", ["Q4_0", "Q6_K"])
def test_llama_cpp_repeats_a_token_once_its_file_is_repaired(
    cli, copier, own_copier, wiped_token, tmp_path, kind
):
    healthy = shutil.copytree(copier.folder, tmp_path / "healthy")
    for folder in (own_copier, healthy):
        widen(folder)
    reference = convert(healthy, tmp_path / "healthy.gguf")
    exact = convert(own_copier, tmp_path / "exact.gguf")
    source = quantize(exact, tmp_path / "bad.gguf", "Q8_0", "--token-embedding-type", kind)
    before, saved = source.read_bytes(), tmp_path / "good.gguf"
    summary = cli.json("scan", source, "--ids", f"{wiped_token},300-320")
    assert "End the name with .gguf" in cli.refusal("fix", source, "--save", tmp_path / "good")
    assert "never overwritten" in cli.refusal("fix", source, "--save", exact)
    for _ in range(2):  # the second finds it saved
        card = cli.json("fix", source, "--from", reference, "--save", saved)
        assert card["patched"] == [wiped_token]
    for path, is_repeated in ((source, False), (saved, True)):
        with LlamaServer(path) as server:
            [reply] = server.replies(summary["probe"], [wiped_token])
        assert (reply[:1] == [wiped_token]) == is_repeated

    old, new = gguf.GGUFReader(source), gguf.GGUFReader(saved)
    assert source.read_bytes() == before
    assert [(f.name, f.contents()) for f in old.fields.values()] == [
        (f.name, f.contents()) for f in new.fields.values()
    ]
    for was, now in zip(old.tensors, new.tensors, strict=True):
        if was.name == "token_embd.weight":
            assert now.tensor_type.name == kind.replace("Q6_K", "Q8_0")
            rows = [gguf.dequantize(t.data, t.tensor_type) for t in (was, now)]
            others = [np.delete(matrix, wiped_token, 0) for matrix in rows]
            np.testing.assert_allclose(*others, atol=np.abs(rows[0]).max() / 200 * (kind == "Q6_K"))
        elif was.name != "output.weight":
            assert (was.name, was.data.tobytes()) == (now.name, now.data.tobytes())


@needs_llama_cpp
def test_a_tied_file_gains_an_output_matrix_that_llama_cpp_uses(tokenizer, tmp_path):
    tiny.random_model(tmp_path, tokenizer, tie_word_embeddings=True, initializer_range=0.2)
    source, saved = convert(tmp_path, tmp_path / "tied.gguf", "Q8_0"), tmp_path / "parted.gguf"
    prompt, model = list(range(300, 310)), load(source, device="cpu")
    state = model.module.model(torch.tensor([prompt])).last_hidden_state[0, -1]
    none, raised = NewRows.of({}, len(state)), NewRows.of({400: state.numpy()}, len(state))
    finish(write_gguf(GgufFile(source), none, raised, saved, Reporter()))
    assert torch.equal(load(saved, device="cpu").embeddings, model.embeddings)
    for path in (source, saved):
        with LlamaServer(path) as server:
            assert (server.complete([prompt], 1)[0]["tokens"] == [400]) == (path == saved)
