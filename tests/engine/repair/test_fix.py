import itertools
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from glitchprober.engine.console import answering
from glitchprober.engine.data.pieces import pieces
from glitchprober.engine.repair.real_text import real_texts
from glitchprober.engine.runs.folder import Run
from glitchprober.profiles.probe import (
    CONFIRMATION_PROBES,
    MAIN_PROBES,
    SLOT,
    common_words,
    load_probe,
)
from glitchprober.profiles.repair_prompts import load_repair_prompts
from tests.helpers import EMBEDDINGS, GPT2, change_weights, fail_at_write, scan_into
from tests.reference import Reference

UNDERTRAINED = [30905, 42089]  # rawdownload and " TheNitrome"


pytestmark = pytest.mark.usefixtures("small_scorecard")


@pytest.fixture(scope="module")
def _gpt2_run(tmp_path_factory):
    ids = ",".join(map(str, [*UNDERTRAINED, 262, 447, 2941, 1776, 22145]))
    return scan_into(tmp_path_factory.mktemp("gpt2"), GPT2, "--ids", ids, "--device", "cpu")


@pytest.fixture
def gpt2_run(_gpt2_run, home):
    return shutil.copytree(_gpt2_run, home / "runs" / _gpt2_run.name)


def test_gpt2s_famous_tokens_are_glitches_and_those_that_work_in_text_are_not(cli, gpt2_run):
    rows = [row for row in cli.rows(gpt2_run) if row["failed"] is not None]
    assert [(row["text"], row["verdict"], row["undertrained"], row["cause"]) for row in rows] == [
        (" the", "normal", False, None),
        (");", "fragile", False, None),
        ("ccording", "fragile", False, None),
        (" warns", "fragile", False, None),
        ("rawdownload", "glitch", True, "untrained"),
        (" TheNitrome", "glitch", True, "untrained"),
    ]
    findings = cli.json("resume", gpt2_run)["findings"]
    assert [(f["kind"], f["severity"], sorted(f["ids"])) for f in findings] == [
        ("broken-tokens", "warning", UNDERTRAINED)
    ]


def test_a_saved_model_reads_and_repeats_the_tokens_and_is_otherwise_the_same(
    cli, gpt2_run, tmp_path, monkeypatch
):
    monkeypatch.setattr(answering, "SENTENCE_TOKENS", 4)
    card = cli.json("fix", gpt2_run, "--tokens", "undertrained", "--save", tmp_path / "fixed")
    original, saved = Reference(GPT2), Reference(tmp_path / "fixed")
    assert card["patched"] == UNDERTRAINED
    assert saved.model.config.tie_word_embeddings is False
    text = torch.tensor([original.tokenizer.encode("The quick brown fox (as ever) jumps.")])
    changed = (saved.model(text).logits != original.model(text).logits).any(1)[0]
    assert changed.nonzero()[:, 0].tolist() == UNDERTRAINED

    for probe, rates in zip([card["probe"], *card["confirmation"]], card["held_out"], strict=True):
        failed = saved.failed(probe, card["patched"])
        assert (rates["before"], rates["after"]) == (0, failed.count(False) / len(failed))
    assert sum(rates["after"] for rates in card["held_out"]) / len(card["held_out"]) >= 0.75

    answer = cli.json("try", gpt2_run, "--id", card["patched"][0])
    for side, reference in (("original", original), ("fixed", saved)):
        [reply] = reference.replies(card["probe"], card["patched"][:1])
        assert answer[side]["reply"].startswith(reply)
        for sentence in answer["sentences"]:
            ids = torch.tensor([reference.tokenizer.encode("\n" + sentence["text"])])
            written = reference.model.generate(ids, max_new_tokens=4)[0, ids.shape[1] :]
            assert sentence[side] == reference.decode(written)
    assert len(answer["sentences"]) == 2

    @torch.no_grad()
    def predictions(reference, *pieces):
        texts = ("Yesterday I played a game by", *pieces, " and it was a lot of")
        ids = [token for text in texts for token in reference.tokenizer.encode(text)]
        return reference.model(torch.tensor([ids])).logits[0, -7:].log_softmax(-1)

    teacher = predictions(original, " The", "Nit", "rome")
    before, after = (
        (teacher.exp() * (teacher - predictions(model, " TheNitrome"))).sum(-1).mean()
        for model in (original, saved)
    )
    assert after < min(0.15, before / 2)


def test_a_split_tokenizer_spells_the_tokens_and_keeps_all_others(
    cli, copier, own_copier, tmp_path
):
    [leaf], [part], [byte] = map(copier.tokenizer.encode, (" woman", " w", "~"))
    change_weights(
        own_copier,
        lambda weights: weights[EMBEDDINGS].index_fill_(0, torch.tensor([leaf, part, byte]), 0),
    )
    run = cli.json("scan", own_copier)["run"]
    options = ("--method", "split", "--tokens", "undertrained", "--save", tmp_path / "split")
    card = cli.json("fix", run, *options)
    reasons = {entry["id"]: entry["reason"] for entry in card["left_alone"]}
    assert card["patched"] == [leaf]
    assert "single byte" in reasons[byte] and "merged from it" in reasons[part]
    assert "added token" in reasons[copier.untrained[0]]
    saved = AutoTokenizer.from_pretrained(tmp_path / "split")
    assert (
        leaf not in saved.encode("a woman") and saved.decode(saved.encode("a woman")) == "a woman"
    )
    others = " ".join(word for word in common_words() if word != "woman")
    assert saved.encode(others) == copier.tokenizer.encode(others)


def test_a_sentence_is_tokenized_and_near_entries_are_offered(cli, gpt2_run, monkeypatch):
    monkeypatch.setitem(answering.REPLY_TOKENS, "continued", 4)
    out = cli("try", gpt2_run, "solidgoldmagikarp").out
    assert 'tokens: "solid"' in out and 'Nearest entries: " SolidGoldMagikarp"' in out
    out = cli("try", gpt2_run, "Ask TheNitrome now", "--method", "split").out
    assert "Ask« TheNitrome» now" in out and "goes on from it" in out and "FAIL" not in out
    assert '" TheNitrome" is left alone (a token that stays is merged from it: id 42090)' in out


def test_a_healthy_token_is_left_alone(cli, finished_run):
    answer = cli.json("try", finished_run, " people")
    assert (answer["text"], answer["patched"]) == (" people", [])
    assert answer["original"] == answer["fixed"]
    assert answer["fixed"]["passed"] is True
    assert not (finished_run / "fixes").exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((), "either a text or --id"),
        (("--id", "99999"), "no id 99999"),
        (("a", "--prompt", "no slot"), "{token} exactly once"),
        (("a", "--probe", "nope"), "no probe"),
        (("q " * 400,), "between 1 and 256"),
    ],
)
def test_a_bad_question_gets_one_message(cli, finished_run, arguments, cause):
    assert cause in cli.refusal("try", finished_run, *arguments)


def test_saving_is_refused_before_any_work(cli, copier, finished_run, tmp_path):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "mine.txt").write_text("mine")
    for options, cause in [
        (("--save", copier.folder), "source model"),
        (("--save", tmp_path / "notes"), "holds something else"),
        (("--save", tmp_path / "notes" / "mine.txt" / "below"), "Cannot create"),
        (("--save", tmp_path / "new", "--method", "rule"), "hooks"),
        (("--keep", tmp_path / "missing.txt"), "Cannot read"),
        (("--ids", "70"), "no broken tokens"),
    ]:
        assert cause in cli.refusal("fix", finished_run, *options)
    assert not (finished_run / "fixes").exists()
    assert cli.json("runs")[0]["state"] == "finished"


def test_a_failed_save_leaves_nothing_and_resume_completes_it(
    cli, wiped_run, tmp_path, monkeypatch
):
    def full_disk(*_):
        raise OSError(28, os.strerror(28))

    (tmp_path / "out").mkdir()
    command = ("fix", wiped_run, "--save", tmp_path / "out" / "fixed")
    with monkeypatch.context() as patch:
        patch.setattr("glitchprober.engine.repair.saving._write_note", full_disk)
        assert cli(*command).code == 3
    assert not any((tmp_path / "out").iterdir())
    card = cli.json("resume")
    note = json.loads((tmp_path / "out" / "fixed" / "glitchprober.json").read_text())
    assert note["patched"] == card["patched"] == cli.json(*command)["patched"] != []


def test_a_saved_model_keeps_its_dtype_and_generation_config(
    cli, own_copier, wiped_token, tmp_path
):
    AutoModelForCausalLM.from_pretrained(own_copier, dtype=torch.bfloat16).save_pretrained(
        own_copier
    )
    (own_copier / "generation_config.json").write_text('{"temperature": 0.3, "eos_token_id": 0}')
    run = cli.json("scan", own_copier, "--ids", f"{wiped_token},300-340")["run"]
    card = cli.json("fix", run, "--save", tmp_path / "fixed")
    for name in ("generation_config.json", "chat_template.jinja", "tokenizer.json"):
        assert (tmp_path / "fixed" / name).read_bytes() == (own_copier / name).read_bytes()
    old, new = (
        load_file(folder / "model.safetensors") for folder in (own_copier, tmp_path / "fixed")
    )
    assert {tensor.dtype for tensor in new.values()} == {torch.bfloat16}
    changed = (old.pop(name := "model.embed_tokens.weight") != new.pop(name)).any(1)
    assert changed.nonzero()[:, 0].tolist() == card["patched"] == [wiped_token]
    changed = (old.pop("lm_head.weight") != new.pop("lm_head.weight")).any(1)
    assert set(changed.nonzero()[:, 0].tolist()) <= {wiped_token}
    assert all(torch.equal(old[name], new[name]) for name in old)


def test_a_break_at_any_checkpoint_of_a_fix_resumes_to_the_same_scorecard(
    cli, finished_run, monkeypatch
):
    monkeypatch.setattr("glitchprober.engine.repair.fixing.MAX_BLOCK", 4)
    fields = ("patched", "tokens", "left_alone", "held_out", "harm")
    unbroken = cli.json("fix", finished_run)
    for number in itertools.count(1):
        shutil.rmtree(finished_run / "fixes")
        with monkeypatch.context() as patch:
            fail_at_write(patch, number)
            if cli("fix", finished_run).code == 0:
                break
        assert cli.json("runs")[0]["state"] == "failed"
        resumed = cli.json("resume", finished_run)
        assert [resumed[key] for key in fields] == [unbroken[key] for key in fields]
    assert number > 2 and unbroken["patched"]
    assert not Run(Path(unbroken["run"])).pending_fix.exists()


def test_no_probe_is_trained_on_and_no_scored_text_gives_contexts():
    def surroundings(spec):
        before, after = spec.template.split(SLOT)
        return before[-1:], after + spec.prefill

    prompt_file = load_repair_prompts()
    trained, checked = (
        {surroundings(spec) for spec in prompts(True) + prompts(False)}
        for prompts in (prompt_file.to_train, prompt_file.to_check)
    )
    assert not trained & checked
    assert not (trained | checked) & {
        surroundings(load_probe(name)) for name in MAIN_PROBES + CONFIRMATION_PROBES
    }
    contexts, scored = real_texts("contexts"), real_texts("score")
    for kind in ("prose", "code"):
        assert len(scored[kind]) > 10 and not set(contexts[kind]) & set(scored[kind])


@pytest.mark.parametrize("text", ["word " * 5000, "x" * 9000, "line\n" * 3000])
def test_cutting_text_loses_none(text):
    assert "".join(pieces(text)) == text
    assert max(map(len, pieces(text))) <= 4000
