"""Applies a saved tokenizer's chat template. transformers would import torch to do that."""

import json
import re
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

MESSAGE_KEYS = ({"role", "content"}, {"role", "tool_calls"}, {"from", "value"})
SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


class Message(NamedTuple):
    role: str
    text: str
    text_key: str
    others: dict[str, Any]  # whatever else it holds, such as tool calls and thinking


class Rendered(NamedTuple):
    text: str
    spans: list[tuple[int, int]]  # of each message; together they cover the text
    after_last: str  # what the template writes after the last message


def is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and any(keys <= value.keys() for keys in MESSAGE_KEYS)


def as_messages(values: Any) -> list[Message] | None:
    """From a list in OpenAI's or ShareGPT's form. None for any other list."""
    if not values or not all(map(is_message, values)):
        return None
    return list(map(_message, values))


def _message(value: Mapping[str, Any]) -> Message:
    role_key, text_key = ("role", "content") if "role" in value else ("from", "value")
    others = dict(value)
    role, content = str(others.pop(role_key)), others.get(text_key)
    text = ""
    if isinstance(content, str):
        text = others.pop(text_key)
    elif isinstance(content, list):
        others[text_key] = parts = list(content)
        for index, part in enumerate(content):
            if isinstance(part, Mapping) and isinstance(part.get("text"), str):
                text += part["text"]
                parts[index] = {key: item for key, item in part.items() if key != "text"}
    return Message(SHAREGPT_ROLES.get(role, role), text, text_key, others)


class ChatFormat:
    """`markers` are the tokens that frame a turn, by their text."""

    def __init__(self, tokenizer_folder: Path, markers: Mapping[str, int]) -> None:
        self._template, self._markers = _read_template(tokenizer_folder), markers
        longest_first = sorted(markers, key=len, reverse=True)
        self._marker = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def render(self, messages: list[Message]) -> Rendered | None:
        """None without a template, or if it refuses the messages or leaves some text out."""
        if self._template is None:
            return None
        turns = [{"role": message.role, "content": message.text} for message in messages]
        try:
            text, ends = self._template.render(messages=turns), [0]
            for content in (message.text.strip() for message in messages):
                ends.append(text.index(content, ends[-1]) + len(content))
        except Exception:  # a template may refuse in a way of its own choosing
            return None
        spans = list(zip(ends, [*ends[1:-1], len(text)], strict=False))
        return Rendered(text, spans, text[ends[-1] :])

    def markers_in(self, text: str) -> Iterator[tuple[int, int, int]]:
        """Each one's id, start and end."""
        for match in self._marker.finditer(text):
            yield self._markers[match[0]], match.start(), match.end()


def _read_template(folder: Path) -> Template | None:
    # The settings under which transformers renders a template.
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda x, **options: json.dumps(
        x, **{"ensure_ascii": False} | options
    )
    try:
        source = (folder / "chat_template.jinja").read_text("utf-8")
        config = json.loads((folder / "tokenizer_config.json").read_bytes())
        names: dict[str, Any] = {"strftime_now": time.strftime, "add_generation_prompt": False}
        names |= {k: v for k, v in config.items() if k.endswith("_token") and isinstance(v, str)}
        source = re.sub(r"(\{%-?\s*)generation\b", r"\1if true", source)  # which only marks text
        source = re.sub(r"(\{%-?\s*)endgeneration\b", r"\1endif", source)
        return environment.from_string(source, names)
    except (FileNotFoundError, TemplateError):
        return None
