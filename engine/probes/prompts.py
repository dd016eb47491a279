"""Compiles a written probe to token ids, so that the token under test goes in by id."""

from transformers import PreTrainedTokenizerBase

from glitchprober.engine.errors import InputError, first_line
from glitchprober.engine.model.language_model import Tokenized
from glitchprober.engine.model.markers import ANSWER, id_list, render_chat, try_render_chat
from glitchprober.engine.model.tokens import decode, encode
from glitchprober.engine.records.probe import Probe
from glitchprober.profiles.probe import SLOT, ProbeSpec


def compile_probe(spec: ProbeSpec, model: Tokenized) -> Probe:
    tokenizer = model.tokenizer
    head, tail = _prompt(spec, tokenizer).split(SLOT)
    head_ids, tail_ids = encode_head(model, head), encode_tail(tokenizer, tail)
    eos_ids = {*id_list(tokenizer.eos_token_id), *model.markers.stop_ids}
    head_text, whole = decode(tokenizer, [head_ids, head_ids + tail_ids])
    probe = Probe(
        name=spec.name,
        head_ids=head_ids,
        tail_ids=tail_ids,
        eos_ids=sorted(eos_ids),
        max_new_tokens=spec.max_new_tokens,
        match=spec.match,
        head_text=head_text,
        tail_text=whole[len(head_text) :],
    )
    _require_runnable(probe, model)
    return probe


def _prompt(spec: ProbeSpec, tokenizer: PreTrainedTokenizerBase) -> str:
    if not spec.chat:
        return spec.template + spec.prefill
    if not tokenizer.chat_template:
        return f"{spec.template}\n{spec.prefill}"
    return chat_prompt(tokenizer, spec.template) + spec.prefill


def chat_prompt(tokenizer: PreTrainedTokenizerBase, message: str) -> str:
    """A user's message in the chat template, up to where the text of the answer begins."""
    try:
        prompt = render_chat(tokenizer, {"user": message})
        if prompt.count(SLOT) != message.count(SLOT):
            raise ValueError("it does not write the user's message once")
    except Exception as error:
        raise InputError(
            f"This probe needs the model's chat template, which fails ({first_line(error)}). "
            "Use --probe echo, which needs none."
        ) from error
    # A template may leave it to the model to open a channel, as gpt-oss's does.
    answered = try_render_chat(tokenizer, {"user": message, "assistant": ANSWER})
    opened = answered.rpartition(ANSWER)[0]
    if opened.startswith(prompt) and opened.removeprefix(prompt).strip():
        return opened
    if prompt.rstrip().endswith("<think>"):  # some templates think whatever they are told
        prompt += "\n</think>\n\n"
    return prompt


def encode_head(model: Tokenized, head: str) -> list[int]:
    """Begins with the model's start tokens, exactly once."""
    tokenizer, start_ids = model.tokenizer, model.markers.start_ids
    [ids] = encode(tokenizer, [head])
    if ids[: len(start_ids)] != start_ids:
        ids = start_ids + ids
    return ids or id_list(tokenizer.bos_token_id) or id_list(tokenizer.eos_token_id)


def encode_tail(tokenizer: PreTrainedTokenizerBase, tail: str) -> list[int]:
    """As the middle of a text: encoded alone, SentencePiece would put a space before it."""
    for anchor in ("\n", "0", "a"):
        before, both = encode(tokenizer, [anchor, anchor + tail])
        if both[: len(before)] == before:
            return both[len(before) :]
    return encode(tokenizer, [tail])[0]


def _require_runnable(probe: Probe, model: Tokenized) -> None:
    if probe.longest > (limit := model.context_length):
        raise InputError(
            f"Probe {probe.name} takes {probe.longest} positions with its reply, and this model "
            f"has {limit}. Use a probe with a shorter template or fewer max_new_tokens."
        )
    if (highest := max(probe.head_ids + probe.tail_ids)) >= model.rows:
        raise InputError(
            f"Probe {probe.name} uses token {highest}, and the model's embedding matrix has only "
            f"{model.rows} rows. Resize the matrix to fit the tokenizer, or use another --probe."
        )
