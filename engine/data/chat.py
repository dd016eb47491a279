"""Applies a run's chat template. transformers would import torch to do that."""

import json
import re
import time
from pathlib import Path
from typing import Any, Self

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment


class ChatTemplate:
    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        # The settings under which transformers renders a template.
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = lambda x, **options: json.dumps(
            x, **{"ensure_ascii": False} | options
        )
        source = re.sub(r"(\{%-?\s*)generation\b", r"\1if true", source)  # which only marks text
        source = re.sub(r"(\{%-?\s*)endgeneration\b", r"\1endif", source)
        names = special_tokens | {"strftime_now": time.strftime, "add_generation_prompt": False}
        self._template = environment.from_string(source, names)

    @classmethod
    def of(cls, tokenizer_folder: Path) -> Self | None:
        try:
            source = (tokenizer_folder / "chat_template.jinja").read_text("utf-8")
            config = json.loads((tokenizer_folder / "tokenizer_config.json").read_bytes())
            tokens = {
                k: v for k, v in config.items() if k.endswith("_token") and isinstance(v, str)
            }
            return cls(source, tokens)
        except (FileNotFoundError, TemplateError):
            return None

    def render(self, messages: Any) -> tuple[str, list[int]] | None:
        """The prompt, and where each message ends in it. None if these are no chat messages, or
        if the template refuses them or leaves some of their text out."""
        if not messages or not all(isinstance(m, dict) and "role" in m for m in messages):
            return None
        try:
            turns = [{"role": m["role"], "content": _text(m["content"])} for m in messages]
            text, ends = self._template.render(messages=turns), [0]
            for content in (turn["content"].strip() for turn in turns):
                ends.append(text.index(content, ends[-1]) + len(content))
        except Exception:  # a template may refuse in a way of its own choosing
            return None
        return text, [*ends[1:-1], len(text)]


def _text(content: Any) -> str:
    if isinstance(content, list):
        return "".join(part.get("text") or "" for part in content)
    return "" if content is None else content
