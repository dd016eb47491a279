"""A file's tokenizer, which splits text as llama.cpp does."""

from typing import Any, NamedTuple

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors
from tokenizers import pre_tokenizers as splitters
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast
from transformers.tokenization_utils_base import generate_merges

from glitchprober.engine.errors import InputError
from glitchprober.engine.model.gguf.file import GgufFile

SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LEAD = r"[^\r\n\p{L}\p{N}]?"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
SIGNS, SPACES = r" ?[^\s\p{L}\p{N}]+", r"\s+(?!\S)|\s+"
LINES = rf"\s*[\r\n]+|{SPACES}"
GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{SIGNS}|{SPACES}"
LLAMA3 = rf"{SUFFIX}|{LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{SIGNS}[\r\n]*|{LINES}"
QWEN2 = rf"{SUFFIX}|{LEAD}\p{{L}}+|\p{{N}}|{SIGNS}[\r\n]*|{LINES}"
CASED = (f"{LEAD}{UPPER}*{LOWER}+", f"{LEAD}{UPPER}+{LOWER}*")
TEKKEN = rf"{CASED[0]}|{CASED[1]}|\p{{N}}|{SIGNS}[\r\n/]*|{LINES}"
GPT4O = rf"{CASED[0]}{SUFFIX}?|{CASED[1]}{SUFFIX}?|\p{{N}}{{1,3}}|{SIGNS}[\r\n/]*|{LINES}"
UNNAMED = (r"[\p{P}$+<=>^~|]+", GPT2, r"\p{N}+", "[0-9]{3}")


class Splitting(NamedTuple):
    patterns: tuple[str, ...]  # applied in turn
    is_whole_first: bool = False  # a piece that is a token is not merged from its bytes
    adds_start: bool = False  # unless the file says otherwise


SPLITTINGS = {
    "default": Splitting(UNNAMED),
    **dict.fromkeys(["gpt-2", "phi-2", "mpt", "olmo"], Splitting((GPT2,))),
    **dict.fromkeys(["smollm", "starcoder", "refact", "command-r"], Splitting((r"\p{N}", GPT2))),
    **dict.fromkeys(["llama3", "llama-v3", "llama-bpe"], Splitting((LLAMA3,), True, True)),
    **dict.fromkeys(["dbrx", "smaug-bpe"], Splitting((LLAMA3,))),
    **dict.fromkeys(["qwen2", "deepseek-r1-qwen", "stablelm2"], Splitting((QWEN2,))),
    **dict.fromkeys(["gpt-4o", "llama4"], Splitting((GPT4O,))),
    "tekken": Splitting((TEKKEN,), True, True),
}
# llama.cpp stops on these by their names.
STOP_NAMES = {
    *("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|endoftext|>", "<|end_of_text|>"),
    *("<end_of_turn>", "<eos>", "<turn|>", "<|return|>", "<|call|>", "<EOT>", "[EOT]", "[EOS]"),
    *("<|fim_pad|>", "<|repo_name|>", "<|file_sep|>", "<reponame>"),
}
NAMED_IDS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
SPACE = "\u2581"


def read_tokenizer(file: GgufFile) -> PreTrainedTokenizerBase:
    tokens = _field(file, "tokens")
    kinds = _field(file, "token_type") or [TokenType.NORMAL] * len(tokens)
    count = len(tokens)
    while tokens[count - 1] == f"[PAD{count - 1}]":  # the converter's name for a spare row
        count -= 1
    entries = {token: index for index, token in enumerate(tokens[:count])}
    family = _field(file, "model")
    if family not in ("gpt2", "llama"):
        raise _unknown(file, f"'{family}' tokenizer")
    backend, adds_start = (_byte_level if family == "gpt2" else _sentencepiece)(file, entries)
    added = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
    backend.add_tokens(
        [
            AddedToken(token, normalized=False, special=kind != TokenType.USER_DEFINED)
            for token, kind in zip(tokens[:count], kinds, strict=False)
            if kind in added
        ]
    )
    ids = {name: _field(file, f"{key}_token_id") for name, key in NAMED_IDS.items()}
    named = {f"{name}_token": tokens[n] for name, n in ids.items() if n is not None and n < count}
    if _field(file, "add_bos_token", adds_start) and "bos_token" in named:
        backend.post_processor = processors.TemplateProcessing(
            single="start $A",
            special_tokens=[{"id": "start", "ids": [ids["bos"]], "tokens": [named["bos_token"]]}],
        )
    template = file.get("tokenizer.chat_template")
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **named)


def stop_ids(file: GgufFile) -> list[int]:
    stated = [_field(file, f"{name}_token_id") for name in ("eos", "eot", "eom")]
    by_name = {text: n for n, text in enumerate(_field(file, "tokens")) if text in STOP_NAMES}
    if "<|return|>" in by_name:  # in gpt-oss, a message's end is not the turn's
        by_name.pop("<|end|>", None)
    return [token for token in dict.fromkeys([*stated, *by_name.values()]) if token is not None]


def _byte_level(file: GgufFile, entries: dict[str, int]) -> tuple[Tokenizer, bool]:
    name = _field(file, "pre") or "default"
    if name not in SPLITTINGS:
        raise _unknown(file, f"'{name}' pre-tokenizer")
    splitting = SPLITTINGS[name]
    merges = [tuple(merge.split(" ", 1)) for merge in _field(file, "merges", [])]
    backend = Tokenizer(models.BPE(entries, merges, ignore_merges=splitting.is_whole_first))
    splits = [splitters.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    as_bytes = splitters.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = splitters.Sequence([*splits, as_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend, splitting.adds_start


def _sentencepiece(file: GgufFile, entries: dict[str, int]) -> tuple[Tokenizer, bool]:
    scores = dict(zip(_field(file, "tokens"), _field(file, "scores", []), strict=False))
    merges = generate_merges(entries, scores or None)
    backend = Tokenizer(models.BPE(entries, merges, byte_fallback=True))
    writing: list[Any] = [normalizers.Replace(" ", SPACE)]
    reading: list[Any] = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if _field(file, "add_space_prefix", True):
        writing.append(normalizers.Prepend(SPACE))
        reading.append(decoders.Strip(" ", 1, 0))
    backend.normalizer, backend.decoder = normalizers.Sequence(writing), decoders.Sequence(reading)
    return backend, True


def _field(file: GgufFile, name: str, default: Any = None) -> Any:
    return file.get(f"tokenizer.ggml.{name}", default)


def _unknown(file: GgufFile, what: str) -> InputError:
    return InputError(
        f"{file.path} has the {what}, which cannot be rebuilt here. Serve it with llama-server, "
        "and scan the model that it was made from with --server URL."
    )
