"""Turns broken tokens into findings, and puts them in order with those about the whole model."""

import shlex
from collections import Counter
from collections.abc import Mapping
from typing import get_args

from glitchprober.engine.escapes import quoted
from glitchprober.engine.records.diagnosis import Cause, Finding, FindingKind
from glitchprober.engine.records.vocabulary import Vocabulary

NAMED = 8  # tokens in a message


def collect(
    about_model: list[Finding], causes: Mapping[int, Cause | None], vocabulary: Vocabulary, run: str
) -> list[Finding]:
    """Worst first. `causes` has every broken token, and `run` is what commands call the run."""
    run = shlex.quote(run)
    found = [*about_model, *_ids_beyond_matrix(vocabulary)]
    if ids := [token for token, cause in causes.items() if cause == "non-finite"]:
        found.append(_non_finite(ids, vocabulary, run))
    if ids := [token for token, cause in causes.items() if cause == "intrusive"]:
        found.append(_intrusive(ids, vocabulary, run))
    if ids := [token for token in vocabulary.template_ids if token in causes]:
        found.append(_template_untrained(ids, vocabulary, run))
    if causes:
        found.append(_broken_tokens(causes, vocabulary, run))
    kinds = get_args(FindingKind)
    return sorted(found, key=lambda f: (f.severity != "error", kinds.index(f.kind)))


def non_finite_weights(names: list[str]) -> Finding:
    more = f" and {len(names) - 1:,} more tensors" if names[1:] else ""
    return Finding(
        kind="non-finite",
        message=f"There is NaN or infinity in {names[0]}{more}.",
        advice="Training overflowed. Go back to an earlier checkpoint, and train in bfloat16 or "
        "at a lower rate.",
    )


def _non_finite(ids: list[int], vocabulary: Vocabulary, run: str) -> Finding:
    return Finding(
        kind="non-finite",
        ids=ids,
        message=f"There is NaN or infinity in the embedding of {_names(ids, vocabulary)}.",
        advice="Training overflowed. Go back to an earlier checkpoint, or copy these rows from "
        f"one with `glitchprober fix {run} --from CHECKPOINT`. Train in bfloat16 or at a lower "
        "rate.",
    )


def _intrusive(ids: list[int], vocabulary: Vocabulary, run: str) -> Finding:
    return Finding(
        kind="intrusive-token",
        ids=ids,
        message=f"The model writes {_names(ids, vocabulary)} in text that has no place for it.",
        advice=f"`glitchprober fix {run}` gives them new output rows. Until then, list the ids in "
        "suppress_tokens.",
    )


def _template_untrained(ids: list[int], vocabulary: Vocabulary, run: str) -> Finding:
    return Finding(
        kind="template-untrained",
        ids=ids,
        message=f"The chat template writes broken tokens: {_names(ids, vocabulary)}.",
        advice=f"Train their rows when you fine-tune (for LoRA: trainable_token_indices={ids}), "
        f"give them rows first with `glitchprober fix {run}`, or use the template that the model "
        "was trained with.",
    )


def _broken_tokens(causes: Mapping[int, Cause | None], vocabulary: Vocabulary, run: str) -> Finding:
    ids, counts = list(causes), Counter(causes.values())
    kinds = ", ".join(f"{counts[cause]:,} {cause}" for cause in get_args(Cause) if counts[cause])
    subject = "1 token is" if len(ids) == 1 else f"{len(ids):,} tokens are"
    return Finding(
        kind="broken-tokens",
        severity="warning",
        ids=ids,
        message=f"{subject} broken ({kinds or 'under-trained'}): {_names(ids, vocabulary)}.",
        advice=f"`glitchprober check {run} FILE` finds them in your data. `glitchprober fix {run}` "
        "gives them their meaning back.",
    )


def _ids_beyond_matrix(vocabulary: Vocabulary) -> list[Finding]:
    if not (ids := vocabulary.beyond_matrix):
        return []
    span = f"id {ids[0]}" if len(ids) == 1 else f"{len(ids):,} ids from {ids[0]} to {ids[-1]}"
    message = f"The tokenizer has {span}, for which the embedding matrix has no row"
    used = [token for token in ids if token in vocabulary.roles]
    if used:
        message += f", and id {used[0]} is {vocabulary.role_of(used[0])}"
    finding = Finding(
        kind="ids-beyond-matrix",
        severity="error" if used else "warning",
        ids=ids,
        message=f"{message}.",
        advice="Input that holds such an id crashes the model. Call "
        f"resize_token_embeddings({ids[-1] + 1}) and train the new rows, or remove the tokens.",
    )
    return [finding]


def _names(ids: list[int], vocabulary: Vocabulary) -> str:
    """A few of them: first those with a role, then readable words."""

    def rank(token: int) -> tuple[bool, bool, bool]:
        is_readable = vocabulary.texts[token].isprintable()
        return token not in vocabulary.roles, token in vocabulary.reasons, not is_readable

    def name(token: int) -> str:
        if vocabulary.reasons.get(token) == "padding":
            return f"padding row {token}"
        about = filter(None, [f"id {token}", vocabulary.role_of(token)])
        return f"{quoted(vocabulary.texts[token])} ({', '.join(about)})"

    names = ", ".join(map(name, sorted(ids, key=rank)[:NAMED]))
    return f"{names} and {len(ids) - NAMED:,} more" if len(ids) > NAMED else names
