"""Reads a model's vocabulary: each token's text, and whether testing it has a meaning."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from tokenizers import Tokenizer
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from glitchprober.engine.escapes import quoted
from glitchprober.engine.model.indicator import embedding_indicator, looks_untrained
from glitchprober.engine.model.language_model import LanguageModel, Tokenized
from glitchprober.engine.records.vocabulary import Flags, Vocabulary

REPLACEMENT = "\ufffd"
# How a real U+FFFD is written in a vocabulary: as itself, or as its three bytes in byte-level BPE.
REPLACEMENT_SPELLINGS = (REPLACEMENT, "ï¿½")
# Bytes that no UTF-8 text holds, as byte-level BPE and SentencePiece write them.
IMPOSSIBLE_BYTES = {
    spelling for b in (0xC0, 0xC1, *range(0xF5, 0x100)) for spelling in (chr(b), f"<0x{b:02X}>")
}
# A token counts as reachable if its text yields it in one of these surroundings.
CONTEXTS = ("{}", "\n{}", "{}x", "a{}", "1{} x")
BATCH = 8192


def decode(tokenizer: PreTrainedTokenizerBase, sequences: list[list[int]]) -> list[str]:
    """Without clean-up, and with special tokens kept."""
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        texts: list[str] = backend.decode_batch(sequences, skip_special_tokens=False)
        return texts
    return [str(tokenizer.decode(ids, clean_up_tokenization_spaces=False)) for ids in sequences]


def encode(tokenizer: PreTrainedTokenizerBase, texts: list[str]) -> list[list[int]]:
    """Without the special tokens that the tokenizer would add."""
    batches = (texts[start : start + BATCH] for start in range(0, len(texts), BATCH))
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend and not backend.truncation and not backend.padding:
        encodings = (
            backend.encode_batch_fast(batch, add_special_tokens=False) for batch in batches
        )
        return [encoding.ids for batch in encodings for encoding in batch]
    return [
        ids for batch in batches for ids in tokenizer(batch, add_special_tokens=False)["input_ids"]
    ]


def encoder_without_added_tokens(tokenizer: PreTrainedTokenizerBase) -> Callable[[str], list[int]]:
    """Encodes as the tokenizer did before any token was added to it."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if not backend:
        return lambda _: []
    bare = Tokenizer(backend.model)
    bare.normalizer, bare.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
    return lambda text: bare.encode(text).ids


def label(tokenizer: PreTrainedTokenizerBase, token: int) -> str:
    """For a message. A config may name an id that the tokenizer lacks."""
    text = decode(tokenizer, [[token]])[0] if 0 <= token < len(tokenizer) else ""
    return f"{quoted(text)} (id {token})" if text else f"id {token}"


def read_vocabulary(model: LanguageModel) -> Vocabulary:
    if "vocabulary" not in model.prepared:
        model.prepared["vocabulary"] = _read_vocabulary(model)
    vocabulary: Vocabulary = model.prepared["vocabulary"]
    return vocabulary


def _read_vocabulary(model: LanguageModel) -> Vocabulary:
    vocabulary, inputs, outputs = read_texts(model), model.embeddings, model.output_embeddings
    testable = vocabulary.testable()
    is_control = np.isin(range(model.rows), list(model.markers.control_ids))
    tied = was_tied(inputs, outputs)
    indicator = embedding_indicator(inputs, tied, testable)
    # An output row is trained as a tied one is.
    of_outputs = indicator if model.is_tied else embedding_indicator(outputs, True, testable)
    return replace(
        vocabulary,
        indicator=indicator,
        looks_untrained=looks_untrained(indicator, tied, is_control),
        output_looks_untrained=looks_untrained(of_outputs, True, is_control),
    )


def read_texts(model: Tokenized) -> Vocabulary:
    """What the tokenizer alone says."""
    tokenizer, rows = model.tokenizer, model.rows
    pieces = {index: piece for piece, index in tokenizer.get_vocab().items()}
    known = [index for index in range(rows) if index in pieces]

    # Decoded behind another token, since a first token loses its leading space.
    anchor = encode(tokenizer, ["a"])[0]
    skip = len(decode(tokenizer, [anchor])[0])
    texts = [""] * rows
    for index, text in zip(known, decode(tokenizer, [[*anchor, i] for i in known]), strict=True):
        texts[index] = text[skip:]

    control = model.markers.control_ids
    reasons = {}
    for index, text in enumerate(texts):
        if index not in pieces:
            reasons[index] = "padding"
        elif index in control:
            reasons[index] = "control"
        elif REPLACEMENT in text and _is_partial(text, pieces[index]):
            reasons[index] = "partial-utf8"
        elif not text.strip():
            reasons[index] = "blank"

    return Vocabulary(
        texts=texts,
        reasons=reasons,
        unreachable=_unreachable(tokenizer, texts, pieces, reasons),
        indicator=np.full(rows, np.nan, dtype=np.float32),
        looks_untrained=np.zeros(rows, dtype=bool),
        output_looks_untrained=np.zeros(rows, dtype=bool),
        roles=model.markers.roles,
        beyond_matrix=sorted(index for index in pieces if index >= rows),
    )


def was_tied(inputs: Tensor, outputs: Tensor) -> bool:
    """By the values, since a repaired model is saved untied with most rows as they were."""
    if outputs.shape != inputs.shape:
        return False
    ours, theirs = (matrix[:: len(inputs) // 256 + 1].float().cpu() for matrix in (inputs, outputs))
    return bool((ours == theirs).all(1).float().mean() > 0.5)


def _is_partial(text: str, piece: str) -> bool:
    """Whether decoding put in a U+FFFD that the token does not hold."""
    return text.count(REPLACEMENT) > sum(map(piece.count, REPLACEMENT_SPELLINGS))


def _unreachable(
    tokenizer: PreTrainedTokenizerBase,
    texts: list[str],
    pieces: dict[int, str],
    reasons: dict[int, str],
) -> Flags:
    flags = np.zeros(len(texts), dtype=bool)
    doubtful = []
    for index in range(len(texts)):
        if reasons.get(index) == "partial-utf8":  # it has no text to encode
            flags[index] = not IMPOSSIBLE_BYTES.isdisjoint([pieces[index], *pieces[index]])
        else:
            doubtful.append(index)
    for context in CONTEXTS:
        encoded = encode(tokenizer, [context.format(texts[index]) for index in doubtful])
        doubtful = [index for index, ids in zip(doubtful, encoded, strict=True) if index not in ids]
    flags[doubtful] = True
    return flags
