"""The tokens that are not text: what starts a prompt, ends a reply or frames a chat."""

from dataclasses import dataclass
from itertools import takewhile

from transformers import GenerationConfig, PreTrainedTokenizerBase

from glitchprober.engine.records.vocabulary import Role

QUESTION, ANSWER = "Qqq", "Zzz"  # found again in a rendered conversation


@dataclass(frozen=True)
class Markers:
    start_ids: list[int]  # what every prompt begins with
    stop_ids: list[int]  # what `generate` stops on
    end_of_turn: int | None  # what the chat template puts after an answer
    template_ids: list[int]
    roles: dict[int, list[Role]]
    control_ids: set[int]

    @property
    def end_ids(self) -> set[int]:
        """Any that may end a turn, whether or not `generate` stops on it."""
        return {token for token, roles in self.roles.items() if "stop" in roles}


def read_markers(tokenizer: PreTrainedTokenizerBase, generation: GenerationConfig) -> Markers:
    template_ids = _template_ids(tokenizer)
    start_ids = _added_start(tokenizer) or _template_start(tokenizer, template_ids)
    stop_ids = id_list(generation.eos_token_id)
    end_of_turn = _end_of_turn(tokenizer, [*template_ids, *stop_ids])
    holders: dict[Role, list[int]] = {
        "start": start_ids,
        "stop": [*stop_ids, *id_list(tokenizer.eos_token_id), *id_list(end_of_turn)],
        "pad": id_list(tokenizer.pad_token_id),
        "template": template_ids,
    }
    roles: dict[int, list[Role]] = {}
    for role, ids in holders.items():
        for token in dict.fromkeys(ids):
            roles.setdefault(token, []).append(role)
    special = [token for token, added in tokenizer.added_tokens_decoder.items() if added.special]
    control_ids = {*tokenizer.all_special_ids, *special, *roles}
    return Markers(start_ids, stop_ids, end_of_turn, template_ids, roles, control_ids)


def id_list(ids: int | list[int] | None) -> list[int]:
    """A config gives one id, several or none."""
    if ids is None:
        return []
    return [ids] if isinstance(ids, int) else list(ids)


def render_chat(tokenizer: PreTrainedTokenizerBase, turns: dict[str, str]) -> str:
    """`turns` are by role. Unless the assistant speaks last, the text asks for its answer."""
    messages = [{"role": role, "content": content} for role, content in turns.items()]
    text = tokenizer.apply_chat_template(
        messages,
        tokenize=False,
        add_generation_prompt=messages[-1]["role"] != "assistant",
        enable_thinking=False,
    )
    return str(text)


def try_render_chat(tokenizer: PreTrainedTokenizerBase, turns: dict[str, str]) -> str:
    """Empty where there is no template, or it refuses these turns in a way of its own choosing."""
    try:
        return render_chat(tokenizer, turns)
    except Exception:
        return ""


def _template_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Added tokens that the chat template names, or puts together from a role."""
    if not tokenizer.chat_template:
        return []
    written = str(tokenizer.chat_template)
    for roles in (["system", "user"], ["user"], ["user", "assistant"]):
        written += try_render_chat(tokenizer, dict.fromkeys(roles, "a"))
    # An added word such as "content" occurs in any template's code without being a marker.
    return sorted(
        index
        for index, token in tokenizer.added_tokens_decoder.items()
        if token.content.strip()
        and token.content in written
        and (token.special or not token.content.strip().isalnum())
    )


def _added_start(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """What the tokenizer itself puts before a text."""
    bare = tokenizer.encode("a", add_special_tokens=False)
    return list(takewhile(lambda token: token != bare[0], tokenizer.encode("a")))


def _template_start(tokenizer: PreTrainedTokenizerBase, template_ids: list[int]) -> list[int]:
    """The markers that begin a conversation, as against those that begin a turn."""
    prompt = try_render_chat(tokenizer, {"user": QUESTION})
    ids = tokenizer.encode(prompt, add_special_tokens=False)
    leading = list(takewhile(template_ids.__contains__, ids))
    if leading and leading[-1] != tokenizer.bos_token_id:
        leading.pop()  # it opens the first turn
    return list(takewhile(lambda token: ids.count(token) == 1, leading))


def _end_of_turn(tokenizer: PreTrainedTokenizerBase, marker_ids: list[int]) -> int | None:
    conversation = try_render_chat(tokenizer, {"user": QUESTION, "assistant": ANSWER})
    ending = tokenizer.encode(conversation.partition(ANSWER)[2], add_special_tokens=False)
    return next((token for token in ending if token in marker_ids), None)
