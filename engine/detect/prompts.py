"""Compiles a written probe to token ids, so that the token under test goes in by id."""

from transformers import PreTrainedTokenizerBase

from engine.errors import InputError, first_line
from engine.model.loading import LanguageModel
from engine.model.tokens import decode, encode
from engine.probe import Probe
from profiles.probe import SLOT, ProbeSpec


def compile_probe(spec: ProbeSpec, model: LanguageModel) -> Probe:
    tokenizer = model.tokenizer
    head, tail = _prompt(spec, tokenizer).split(SLOT)
    head_ids, tail_ids = _encode_head(tokenizer, head), encode_tail(tokenizer, tail)
    stops = model.module.generation_config.eos_token_id
    eos_ids = {tokenizer.eos_token_id, *(stops if isinstance(stops, list) else [stops])}
    head_text, whole = decode(tokenizer, [head_ids, head_ids + tail_ids])
    probe = Probe(
        name=spec.name,
        head_ids=head_ids,
        tail_ids=tail_ids,
        eos_ids=sorted(index for index in eos_ids if index is not None),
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
    try:
        prompt = str(
            tokenizer.apply_chat_template(
                [{"role": "user", "content": spec.template}],
                tokenize=False,
                add_generation_prompt=True,
                enable_thinking=False,
            )
        )
        if prompt.count(SLOT) != 1:
            raise ValueError("it does not write the user's message once")
    except Exception as error:
        raise InputError(
            f"Probe {spec.name} needs the model's chat template, which fails "
            f"({first_line(error)}). Use --probe echo, which needs none."
        ) from error
    if prompt.rstrip().endswith("<think>"):  # some templates think whatever they are told
        prompt += "\n</think>\n\n"
    return prompt + spec.prefill


def _encode_head(tokenizer: PreTrainedTokenizerBase, head: str) -> list[int]:
    """Begins with exactly one BOS where the tokenizer or the chat template adds one."""
    [ids] = encode(tokenizer, [head])
    bos = tokenizer.bos_token_id
    if tokenizer.encode("a")[0] == bos and ids[:1] != [bos]:
        return [bos, *ids]
    return ids or [bos if bos is not None else tokenizer.eos_token_id]


def encode_tail(tokenizer: PreTrainedTokenizerBase, tail: str) -> list[int]:
    """As the middle of a text: encoded alone, SentencePiece would put a space before it."""
    for anchor in ("\n", "0", "a"):
        before, both = encode(tokenizer, [anchor, anchor + tail])
        if both[: len(before)] == before:
            return both[len(before) :]
    return encode(tokenizer, [tail])[0]


def _require_runnable(probe: Probe, model: LanguageModel) -> None:
    limit = getattr(model.config, "max_position_embeddings", None)
    if limit and probe.longest > limit:
        raise InputError(
            f"Probe {probe.name} takes {probe.longest} positions with its reply, and this model "
            f"has {limit}. Use a probe with a shorter template or fewer max_new_tokens."
        )
    if (highest := max(probe.head_ids + probe.tail_ids)) >= model.rows:
        raise InputError(
            f"Probe {probe.name} uses token {highest}, and the model's embedding matrix has only "
            f"{model.rows} rows. Resize the matrix to fit the tokenizer, or use another --probe."
        )
