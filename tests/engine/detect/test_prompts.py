import dataclasses

import pytest
from tokenizers.processors import TemplateProcessing

from engine.detect.prompts import compile_probe
from engine.errors import InputError
from profiles.probe import ProbeSpec, load_probe
from tests import tiny
from tests.helpers import load


@pytest.fixture(scope="module")
def model(copier):
    return load(copier.folder)


def compile_with(model, template, adds_bos=False):
    tokenizer = tiny.make_tokenizer()
    tokenizer.chat_template, tokenizer.bos_token = template, "<|end|>"
    if adds_bos:
        tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
            single="<|end|> $A", special_tokens=[("<|end|>", 0)]
        )
    return compile_probe(load_probe("paper"), dataclasses.replace(model, tokenizer=tokenizer))


@pytest.mark.parametrize(
    ("opening", "adds_bos"), [("{{ bos_token }}", True), ("{{ bos_token }}", False), ("", True)]
)
def test_a_chat_prompt_has_exactly_one_bos(model, opening, adds_bos):
    probe = compile_with(model, opening + "{{ messages[0].content }}\n", adds_bos)
    assert (probe.head_ids[0], probe.head_ids.count(0)) == (0, 1)


@pytest.mark.parametrize(
    "ending",
    ["<think>\n", "{% if enable_thinking is false %}<think></think>{% else %}<think>{% endif %}"],
)
def test_thinking_is_closed_before_the_answer(model, ending):
    tail = compile_with(model, "{{ messages[0].content }}" + ending).tail_text
    assert tail.count("<think>") == tail.count("</think>") == 1
    assert tail.endswith(load_probe("paper").prefill)


def test_a_broken_chat_template_is_named(model):
    with pytest.raises(InputError, match="chat template"):
        compile_with(model, "{{ raise_exception('no') }}")


def test_a_probe_longer_than_the_context_is_refused(model):
    with pytest.raises(InputError, match="positions"):
        compile_probe(ProbeSpec(name="long", template="q " * 5000 + "{token}"), model)
