"""Scans through llama.cpp's server, and through a stand-in for vLLM and SGLang."""

import json
import random
import time
from pathlib import Path

import pytest
import torch

from glitchprober.engine.backends.server import client
from tests import tiny
from tests.engine.backends.completions import Completions
from tests.forked import Forked
from tests.helpers import change_weights, wait_until
from tests.llama_cpp import LlamaServer, convert, needs_llama_cpp
from tests.reference import Reference

KEY = "sk-7f3a9c"
FIELDS = ("text", "verdict", "failed", "reason")


def verdicts(cli, run):
    rows = cli.rows(run)
    return {row["id"]: [row[f] for f in FIELDS] for row in rows if row["verdict"] != "unchecked"}


@pytest.fixture
def few_words(monkeypatch):
    monkeypatch.setattr("glitchprober.engine.probes.control.WORDS", 20)
    monkeypatch.setattr(client, "FIRST_PAUSE", 0.01)


@pytest.fixture
def some_ids(copier):
    return "--ids", ",".join(map(str, [*copier.untrained, *copier.fragile[:4], *range(300, 330)]))


@needs_llama_cpp
def test_killing_the_server_and_the_scan_loses_nothing(cli, copier, finished_run, home, tmp_path):
    """And the verdicts are those of the weights."""
    pauses = random.Random(0)

    def wait_for_blocks(more):
        def count():
            return len(list(home.glob("runs/*gguf*/chunks/labels-*")))

        target = count() + more
        wait_until(lambda: count() >= target)
        time.sleep(pauses.uniform(0, 0.05))

    with LlamaServer(path := convert(copier.folder, tmp_path / "copier.gguf")) as server:
        command = ("scan", path, "--server", f"{server.url}/v1/", "--block-size", 32)
        scan = Forked(*command)
        for _ in range(2):
            wait_for_blocks(2)
            server.kill()
            server.start()
        wait_for_blocks(1)
        scan.kill()
        kept = {file: file.stat().st_mtime_ns for file in home.glob("runs/*gguf*/chunks/labels-*")}
        summary = cli.json("resume", path)
    assert (summary["state"], summary["forward"]) == ("finished", "server")
    assert 5 <= len(kept) < len(list(Path(summary["run"]).glob("chunks/labels-*")))
    assert kept == {file: file.stat().st_mtime_ns for file in kept}
    assert verdicts(cli, summary["run"]) == verdicts(cli, finished_run)
    assert "needs the weights" in cli.refusal("fix", summary["run"])
    assert "under-trained" in cli.refusal("check", path, __file__, "--tokens", "undertrained")


@needs_llama_cpp
def test_a_ban_list_stops_an_intrusive_token(cli, copier, own_copier, tmp_path):
    [woman], intruder = copier.tokenizer.encode(" woman"), copier.untrained[5]
    head = Reference(copier.folder).model.lm_head.weight.detach()
    row = 1.5 * head[woman]  # it wins wherever that word belongs
    change_weights(own_copier, lambda weights: weights["lm_head.weight"][intruder].copy_(row))
    summary = cli.json("scan", own_copier, "--strategy", "exhaustive")
    probe, padding = summary["probe"], range(len(copier.tokenizer), len(head))
    listed = json.loads(cli("export", own_copier, "--format", "suppress-tokens").out)
    biases = json.loads(cli("export", own_copier, "--format", "logit-bias").out)
    broken = [row["id"] for row in cli.rows(summary["run"]) if row["cause"] and not row["role"]]
    assert intruder in listed
    assert (set(listed), listed[-len(padding) :]) == ({*broken, *padding}, list(padding))
    assert biases == dict.fromkeys(map(str, listed), -100)
    short = cli("export", own_copier, "--format", "logit-bias", "--limit", 2)
    assert list(json.loads(short.out)) == list(biases)[:2]
    assert f"leaves out {len(listed) - 2}" in short.err

    prompt = torch.tensor([[*probe["head_ids"], woman, *probe["tail_ids"]]])
    generate = Reference(own_copier).model.generate
    written = [generate(prompt, max_new_tokens=1, suppress_tokens=b)[0, -1] for b in (None, listed)]
    assert written[0] == intruder != written[1]
    with LlamaServer(convert(own_copier, tmp_path / "bad.gguf")) as server:
        replies = [server.replies(probe, [woman], logit_bias=ban)[0][0] for ban in ({}, biases)]
    assert replies == written


@pytest.mark.usefixtures("few_words")
@pytest.mark.parametrize("flavour", ["vllm", "sglang"])
def test_a_busy_completions_server_gives_the_weights_verdicts(
    cli, copier, own_copier, finished_run, some_ids, home, monkeypatch, flavour
):
    (own_copier / "model.safetensors").unlink()
    monkeypatch.setenv(client.KEY_VARIABLE, KEY)
    with Completions(copier.folder, flavour, KEY) as server:
        server.fault = lambda number, _: {3: 429, 7: 500, 11: 503}.get(number % 200)
        result = cli("scan", own_copier, "--server", server.url, *some_ids, "--json")
    run = json.loads(result.out)["run"]
    assert verdicts(cli, run).items() <= verdicts(cli, finished_run).items()
    ours, theirs = ([r["probability"] for r in cli.rows(r)[300:330]] for r in (run, finished_run))
    assert ours == pytest.approx(theirs, abs=1e-3)
    stored = b"".join(file.read_bytes() for file in home.rglob("*") if file.is_file())
    assert KEY not in result.out + result.err + stored.decode(errors="replace")


@pytest.mark.usefixtures("few_words")
def test_other_weights_under_the_same_name_are_another_run(cli, copier, monkeypatch):
    monkeypatch.setattr(client, "PATIENCE_SECONDS", 0.2)
    with Completions(copier.folder) as server:
        command = ("scan", copier.folder, "--server", server.url, "--ids", "300-315")
        command += ("--block-size", 8)
        first = cli.json(*command)["run"]
        assert cli.json(*command)["run"] == first
        next(Path(first).glob("chunks/labels-*")).unlink()
        server.fault = lambda _, body: 500 if body else None
        stopped = cli("resume", first)
        assert (stopped.code, "has failed for" in stopped.err) == (3, True)
        server.fault = lambda *_: None
        server.reference.model.get_input_embeddings().weight.data[300:316] = 0
        assert "never mixed" in cli.refusal("resume", first)
        assert cli.json(*command, "--skip-control")["run"] != first
        assert cli.json(*command)["run"] == f"{first}-2"


@pytest.mark.usefixtures("few_words")
def test_a_key_goes_to_no_url_that_only_a_run_names(cli, copier, monkeypatch):
    with Completions(copier.folder) as server:
        run = cli.json("scan", copier.folder, "--server", server.url, "--ids", "300")["run"]
        next(Path(run).glob("chunks/labels-*")).unlink()
        monkeypatch.setenv(client.KEY_VARIABLE, KEY)
        assert cli.json("resume", run)["state"] == "finished"
    assert server.keys_seen == {None}


def test_a_server_that_will_not_do_gets_one_message(cli, copier, tokenizer, tmp_path, monkeypatch):
    def refusal(*options, model=copier.folder):
        return cli.refusal("scan", model, "--server", server.url, *options)

    with Completions(copier.folder) as server:
        other = tokenizer.train_new_from_iterator(["an entirely different text"] * 9, 290)
        tiny.random_model(tmp_path, other)
        assert "whose tokenizer is not that of" in refusal(model=tmp_path)
        assert "reads the weights" in refusal("--strategy", "paper")
        monkeypatch.setenv(client.KEY_VARIABLE, KEY)
        server.fault = lambda _, body: 400 if body else None
        assert "takes no prompts of token ids" in refusal()
        assert "Bearer [key]" in refusal()
        server.fault = lambda *_: 307
        assert "redirects" in refusal()
        server.fault, server.names = lambda *_: None, ["one", "two"]
        assert "--server-model. It has: one, two" in refusal()
        server.key = "another"
        assert "refuses the key" in refusal()
    assert "No server answers" in refusal()
    assert "secret" not in cli.refusal("scan", copier.folder, "--server", "http://a:secret@host")
