import functools
from importlib.resources import files
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer, LlamaTokenizer

from glitchprober.engine.model.indicator import embedding_indicator
from glitchprober.engine.model.tokens import read_vocabulary
from glitchprober.engine.probes.prompts import compile_probe
from glitchprober.engine.runs.folder import Run
from glitchprober.engine.runs.results import Results
from glitchprober.profiles.probe import load_probe
from tests import tiny
from tests.helpers import GPT2, PYTHIA, SMOL, load
from tests.reference import Reference


@functools.cache
def vocabulary_of(name):
    return read_vocabulary(load(name))


@pytest.fixture(scope="module")
def mistral(tmp_path_factory):
    """Mistral-7B's SentencePiece tokenizer on random weights."""
    folder = tmp_path_factory.mktemp("mistral")
    data = (files("mistral_common") / "data" / "tokenizer.model.v1").read_bytes()
    (folder / "tokenizer.model").write_bytes(data)
    tokenizer = LlamaTokenizer.from_pretrained(folder, add_bos_token=True)
    tiny.random_model(folder, tokenizer, rows=32000)
    return load(folder)


def test_rows_without_a_token_are_padding():
    vocabulary = vocabulary_of(PYTHIA)
    padding = [i for i, reason in vocabulary.reasons.items() if reason == "padding"]
    assert (len(vocabulary), padding) == (50304, list(range(50277, 50304)))


def test_gpt2s_odd_tokens():
    vocabulary = vocabulary_of(GPT2)
    assert vocabulary.texts[2644] == " ..."
    assert [vocabulary.texts[i] for i in (215, 188, 201)] == ["\x1b", "\0", "\r"]
    reasons = [vocabulary.reasons.get(i) for i in (447, 250, 50256, 201, 215)]
    assert reasons == ["partial-utf8", "partial-utf8", "control", "blank", None]
    assert (vocabulary.texts[4210], 4210 in vocabulary.reasons) == ("\ufffd", False)
    # Bytes that UTF-8 never uses, and bytes that it does.
    assert vocabulary.unreachable[177:188].all()
    assert not vocabulary.unreachable[[447, 250, 262, 2644]].any()


@pytest.mark.parametrize("name", [SMOL, GPT2, PYTHIA])
def test_no_common_word_or_punctuation_looks_untrained(name):
    vocabulary = vocabulary_of(name)
    flagged = {vocabulary.texts[i] for i in np.flatnonzero(vocabulary.looks_untrained)}
    assert len(flagged) > 20
    assert not flagged & {")", "),", "):", ".", " the", " However", " sighed"}
    assert not vocabulary.looks_untrained[vocabulary.template_ids].any()


def test_sentencepiece_keeps_the_leading_space(mistral):
    vocabulary = read_vocabulary(mistral)
    bare = mistral.tokenizer.convert_tokens_to_ids("the")
    assert (vocabulary.texts[272], vocabulary.texts[bare]) == (" the", "the")
    assert not vocabulary.unreachable[[272, bare]].any()
    letter, lead = mistral.tokenizer.convert_tokens_to_ids(["<0x41>", "<0xE2>"])
    assert (vocabulary.texts[letter], vocabulary.unreachable[letter]) == ("A", True)
    assert vocabulary.reasons[lead] == "partial-utf8"


@pytest.mark.parametrize("name", ["echo", "authors"])
def test_sentencepiece_puts_no_space_after_the_slot(mistral, name):
    spec = load_probe(name)
    probe = compile_probe(spec, mistral)
    prompt = mistral.tokenizer.decode([*probe.head_ids, 272, *probe.tail_ids])
    assert prompt.removeprefix("<s>").lstrip() == spec.template.replace("{token}", " the")


@pytest.mark.parametrize("tied", [False, True])
def test_zero_and_copied_rows_look_untrained_without_hiding_the_others(tied):
    rows = torch.randn(3000, 48, generator=torch.Generator().manual_seed(0)) + 0.5
    unused = rows[0] * 0.2
    rows[:10] = unused + 1e-3 * rows[10:20]
    rows[100:140] = 0
    rows[200:230] = rows[200].clone()
    indicator = embedding_indicator(rows, tied, np.ones(3000, dtype=bool))
    assert np.isfinite(indicator).all()
    low = set(np.flatnonzero(indicator < 0.3))
    assert low == {*range(10), *range(100, 140), *range(200, 230)}


def test_a_tokenizer_of_250000_entries(cli, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained("FacebookAI/xlm-roberta-base")
    tiny.random_model(tmp_path, tokenizer, hidden_size=16, tie_word_embeddings=True)
    summary = cli.json("scan", tmp_path, "--ids", "70,249990-250006", "--skip-control")
    results = Results(Run(Path(summary["run"])))
    texts, reasons = results.vocabulary.texts, results.vocabulary.reasons
    assert (len(texts), texts[70], reasons[250_006]) == (250_007, " the", "padding")
    tested = np.flatnonzero(results.tested).tolist()
    expected = Reference(tmp_path).failed(summary["probe"], tested)
    assert results.failed[tested].tolist() == expected != []


def test_special_added_tokens_and_listed_stop_ids_are_control(own_copier):
    assert [vocabulary_of(SMOL).reasons.get(token) for token in range(17)] == ["control"] * 17
    (own_copier / "generation_config.json").write_text('{"eos_token_id": [0, 300]}')
    vocabulary = read_vocabulary(load(own_copier))
    assert (vocabulary.reasons[300], vocabulary.roles[300]) == ("control", ["stop"])


def test_a_tekken_file_changes_nothing_though_mistral_common_is_installed(tmp_path, tokenizer):
    tiny.random_model(tmp_path, tokenizer, "mistral")
    without = read_vocabulary(load(tmp_path))
    tekken = files("mistral_common") / "data" / "tekken_240911.json"
    (tmp_path / "tekken.json").write_bytes(tekken.read_bytes())
    beside = read_vocabulary(load(tmp_path))
    assert (beside.texts, beside.reasons) == (without.texts, without.reasons)
