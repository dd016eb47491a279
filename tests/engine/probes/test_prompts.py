import dataclasses

import pytest
from tokenizers.processors import TemplateProcessing

from glitchprober.engine.errors import InputError
from glitchprober.engine.probes.prompts import compile_probe
from glitchprober.profiles.probe import ProbeSpec, load_probe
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


def start_of(model, template, probe, post=None):
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(["<s>", "[mask]", "<sop>", "<user>"], special_tokens=True)
    tokenizer.chat_template, tokenizer.bos_token = template, "<s>"
    if post:
        pairs = [(text, tokenizer.convert_tokens_to_ids(text)) for text in post.split()]
        processor = TemplateProcessing(single=f"{post} $A", special_tokens=pairs)
        tokenizer.backend_tokenizer.post_processor = processor
    return compile_probe(load_probe(probe), dataclasses.replace(model, tokenizer=tokenizer))


TURNS = "{% for m in messages %}OPENER{{ m.role }} {{ m.content }}<|end|>{% endfor %}OPENER"


@pytest.mark.parametrize(
    ("template", "post", "start"),
    [
        ("<s>" + TURNS.replace("OPENER", "<|turn|>"), None, "<s>"),  # Gemma 4
        ("[mask]<sop><user>{{ messages[0].content }}<|turn|>", None, "[mask]<sop>"),  # GLM-4
        ("{{ messages[0].content }}", "[mask] <sop>", "[mask]<sop>"),
        (TURNS.replace("OPENER", "<s>"), None, ""),  # SmolLM2, whose BOS opens every turn
        ("<user>{{ messages[0].content }}<|turn|>", None, ""),  # Phi-3
    ],
)
def test_every_prompt_starts_as_the_model_expects(model, template, post, start):
    assert start_of(model, template, "echo", post).head_text.startswith(f"{start}[Pixie]")
    chat = start_of(model, template, "paper", post).head_text
    assert chat.startswith(start) and not (start and chat.count(start) > 1)


def test_the_prefill_is_inside_the_channel_of_the_final_answer(model):
    template = (  # as gpt-oss's does, it leaves the channel to the model
        "{% for m in messages %}<|turn|>{{ m.role }}"
        "{% if m.role == 'assistant' %}<channel>final{% endif %}<message>{{ m.content }}<|end|>"
        "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant{% endif %}"
    )
    tail = compile_with(model, template).tail_text
    assert tail.endswith("assistant<channel>final<message>" + load_probe("paper").prefill)
