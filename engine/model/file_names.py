"""Which of a folder's files make up a transformers model."""

import fnmatch
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import orjson

# Files that decide how a model behaves. Notes or exports saved beside them change nothing.
WEIGHT_FILES = ("model*.safetensors*", "pytorch_model*.bin*")  # in order of preference
SUPPORT_FILES = (
    "config.json",
    "adapter_config.json",
    "adapter_model.*",
    "generation_config.json",
    "tokenizer*",
    "vocab.*",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.*",
    "tekken.json",
    "*.model",
    "*.tiktoken",
)


def model_files(
    names: list[str], with_code: bool, path_of: Callable[[str], str | Path]
) -> list[str]:
    """Those of `names` that transformers loads: one set of weights, and what goes with it."""
    names = sorted(name for name in names if "/" not in name)
    weights = next(filter(None, (fnmatch.filter(names, kind) for kind in WEIGHT_FILES)), [])
    for index in fnmatch.filter(weights, "*.index.json"):  # whose shards may have any names
        # If it is damaged, loading says so.
        with suppress(ValueError, KeyError, TypeError, AttributeError):
            shards = orjson.loads(Path(path_of(index)).read_bytes())["weight_map"].values()
            weights = sorted({*weights, *set(names).intersection(shards)})
    support = (*SUPPORT_FILES, "*.py") if with_code else SUPPORT_FILES
    return [n for n in names if any(fnmatch.fnmatch(n, kind) for kind in support)] + weights
