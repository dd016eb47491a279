"""Turns broken tokens into findings, and puts them in order with those about the whole model."""

import math
import shlex
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple, get_args

from glitchprober.engine.escapes import quoted
from glitchprober.engine.records.diagnosis import Cause, Finding, FindingKind
from glitchprober.engine.records.drift import Drift, totals_by_script
from glitchprober.engine.records.vocabulary import Vocabulary, is_readable
from glitchprober.engine.settings import GGUF, SERVED

NAMED, MOST_LISTED = 8, 32  # tokens in a message, and ids in advice
SERIOUS_FALL = math.log(100)  # in all: one token a hundredfold, or two tenfold


class Subject(NamedTuple):
    """What advice is about."""

    run: str | None  # None for a model in memory, which no command can reach
    revision: str = ""


def collect(
    about_model: list[Finding],
    causes: Mapping[int, Cause | None],
    vocabulary: Vocabulary,
    subject: Subject,
) -> list[Finding]:
    """Worst first. `causes` has every broken token."""
    found = [broken_tokens(causes, vocabulary, subject)] if causes else []
    found += [*about_model, *_ids_beyond_matrix(vocabulary)]
    if ids := [token for token, cause in causes.items() if cause == "non-finite"]:
        found.append(_non_finite(ids, vocabulary, subject))
    if ids := [token for token, cause in causes.items() if cause == "intrusive"]:
        found.append(_intrusive(ids, vocabulary, subject))
    if ids := [token for token in vocabulary.template_ids if token in causes]:
        found.append(_template_untrained(ids, vocabulary, subject))
    return in_order(found)


def in_order(found: Iterable[Finding]) -> list[Finding]:
    kinds = get_args(FindingKind)
    return sorted(found, key=lambda f: (f.severity != "error", kinds.index(f.kind)))


def merged(general: list[Finding], specific: list[Finding]) -> list[Finding]:
    """A specific finding takes the place of a general one of its kind."""
    kinds = {finding.kind for finding in specific}
    return in_order([*(finding for finding in general if finding.kind not in kinds), *specific])


def about_drift(drift: Drift, vocabulary: Vocabulary, subject: Subject, base: str) -> list[Finding]:
    if not (ids := drift.ids):
        return []
    restore = fix_call(subject, base)
    if len(drift.retied) > len(ids) / 2:
        finding = Finding(
            kind="head-retied",
            ids=ids,
            message="Trained output rows were lost when the output matrix was tied to the input "
            f"matrix again: {names(ids, vocabulary)}.",
            advice="Save or merge the model again with tie_word_embeddings set to false, or take "
            f"the rows back with {restore}.",
        )
        return [finding]
    worst = max(totals_by_script(ids, vocabulary.texts), key=lambda total: total.lost)
    count = "1 token has" if len(ids) == 1 else f"{len(ids):,} tokens have"
    finding = Finding(
        kind="drifted-tokens",
        severity="error" if sum(row.fall for row in drift.rows) > SERIOUS_FALL else "warning",
        ids=ids,
        message=f"{count} become less likely through a moved row ({worst.script}: "
        f"{worst.lost:,} of {worst.tokens:,}): {names(ids, vocabulary)}.",
        advice=f"{restore} takes the earlier rows back. To prevent it, freeze the embedding "
        "layers, or train them at a lower rate.",
    )
    return [finding]


def fix_call(subject: Subject, reference: str | None = None) -> str:
    if subject.run is None:
        more = f", from_={reference!r}" if reference else ""
        return f"`glitchprober.fix(model, tokenizer{more})`"
    if subject.revision.startswith(SERVED):
        return "`glitchprober fix` (after a scan without --server)"
    more = f" --from {shlex.quote(reference)}" if reference else ""
    place = "FILE.gguf" if subject.revision.startswith(GGUF) else "DIR"
    return f"`glitchprober fix {shlex.quote(subject.run)}{more} --save {place}`"


def how_to_train(ids: list[int]) -> str:
    listed = sorted(ids) if len(ids) <= MOST_LISTED else "their ids"
    return (
        f"for LoRA: trainable_token_indices={listed}, and modules_to_save=['lm_head'] if the "
        "output matrix is not tied"
    )


def non_finite_weights(tensors: list[str]) -> Finding:
    more = f" and {len(tensors) - 1:,} more tensors" if tensors[1:] else ""
    return Finding(
        kind="non-finite",
        message=f"There is NaN or infinity in {tensors[0]}{more}.",
        advice="Training overflowed. Go back to an earlier checkpoint, and train in bfloat16 or "
        "at a lower rate.",
    )


def _non_finite(ids: list[int], vocabulary: Vocabulary, subject: Subject) -> Finding:
    return Finding(
        kind="non-finite",
        ids=ids,
        message=f"There is NaN or infinity in the embedding of {names(ids, vocabulary)}.",
        advice="Training overflowed. Go back to an earlier checkpoint, or copy these rows from "
        f"one with {fix_call(subject, 'CHECKPOINT')}. Train in bfloat16 or at a lower rate.",
    )


def _intrusive(ids: list[int], vocabulary: Vocabulary, subject: Subject) -> Finding:
    ban = "list the ids in suppress_tokens"
    if subject.run:
        ban = f"ban them: `glitchprober export {shlex.quote(subject.run)} --format logit-bias`"
    return Finding(
        kind="intrusive-token",
        ids=ids,
        message=f"The model writes {names(ids, vocabulary)} in text that has no place for it.",
        advice=f"{fix_call(subject)} gives them new output rows. Until then, {ban}.",
    )


def _template_untrained(ids: list[int], vocabulary: Vocabulary, subject: Subject) -> Finding:
    return Finding(
        kind="template-untrained",
        ids=ids,
        message=f"The chat template writes broken tokens: {names(ids, vocabulary)}.",
        advice=f"Train their rows when you fine-tune ({how_to_train(ids)}), give them rows first "
        f"with {fix_call(subject)}, or use the template that the model was "
        "trained with.",
    )


def broken_tokens(
    causes: Mapping[int, Cause | None], vocabulary: Vocabulary, subject: Subject
) -> Finding:
    ids, counts = list(causes), Counter(causes.values())
    run = subject.run
    check = f"glitchprober check {shlex.quote(run)} FILE" if run else "glitchprober.check"
    kinds = ", ".join(f"{counts[cause]:,} {cause}" for cause in get_args(Cause) if counts[cause])
    count = "1 token is" if len(ids) == 1 else f"{len(ids):,} tokens are"
    return Finding(
        kind="broken-tokens",
        severity="warning",
        ids=ids,
        message=f"{count} broken ({kinds or 'under-trained'}): {names(ids, vocabulary)}.",
        advice=f"`{check}` finds them in your data. "
        f"{fix_call(subject)} gives them their meaning back.",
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


def names(ids: list[int], vocabulary: Vocabulary) -> str:
    """A few of them: first those with a role, then readable words."""

    def rank(token: int) -> tuple[bool, bool, bool]:
        is_word = token < len(vocabulary) and is_readable(vocabulary.texts[token])
        return token not in vocabulary.roles, token in vocabulary.reasons, not is_word

    def name(token: int) -> str:
        if token >= len(vocabulary):
            return f"id {token}"
        if vocabulary.reasons.get(token) == "padding":
            return f"padding row {token}"
        about = filter(None, [f"id {token}", vocabulary.role_of(token)])
        return f"{quoted(vocabulary.texts[token])} ({', '.join(about)})"

    shown = ", ".join(map(name, sorted(ids, key=rank)[:NAMED]))
    return f"{shown} and {len(ids) - NAMED:,} more" if len(ids) > NAMED else shown
