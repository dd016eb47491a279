"""Finds the rows that a fine-tune, a merge or a quantization has moved to a token's harm.

A row is suspected when it has moved further than the rows of ordinary text have. The later model
then reads the token in a probe, as it is and with the earlier row put back, so that nothing but the
row accounts for the difference.
"""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, get_args

import torch
from torch import Tensor

from glitchprober.engine.jobs.progress import Reporter
from glitchprober.engine.model.embeddings import Embeddings
from glitchprober.engine.model.language_model import LanguageModel
from glitchprober.engine.probes.passes import Passes, Prompt
from glitchprober.engine.probes.prompts import compile_probe, encode_tail
from glitchprober.engine.records.drift import Drift, DriftedRow, Side
from glitchprober.engine.records.vocabulary import Vocabulary
from glitchprober.engine.steps import Steps
from glitchprober.profiles.diagnosis import load_texts
from glitchprober.profiles.probe import load_probe

MOVED_ABOVE = 1.6  # times the median move of the rows of ordinary text, around their mean move
LEAST_MOVE = 0.02  # of a row's length, for where the others have not moved at all
FALLEN_ABOVE = math.log(10)
CHUNK_ROWS, TESTED_TOGETHER = 8192, 1024


def find_drift(
    model: LanguageModel,
    vocabulary: Vocabulary,
    earlier: Embeddings,
    reporter: Reporter,
    most_tested: int | None = None,
) -> Steps[Drift]:
    """`earlier` is of a related model."""
    their_ids = earlier.matching_ids(model)
    test = FallTest(model, earlier, their_ids)
    rows: list[DriftedRow] = []
    untested = 0
    for side in reversed(get_args(Side)):
        moved = test.moved[side]
        suspects = [t for t in moved.suspects() if _could_matter(vocabulary, t)]
        if model.is_tied and earlier.inputs is earlier.outputs:  # one row is reported once
            reported = {row.id for row in rows}
            suspects = [token for token in suspects if token not in reported]
        if most_tested and len(suspects) > most_tested:
            untested = max(untested, len(suspects) - most_tested)
            suspects = suspects[:: -(-len(suspects) // most_tested)]
        for start in range(0, len(suspects), TESTED_TOGETHER):
            reporter.stage("drift", start, len(suspects))
            tokens = suspects[start : start + TESTED_TOGETHER]
            falls = yield from test.falls(side, tokens)
            for token, fall, cosine in zip(tokens, falls, moved.cosines(tokens), strict=True):
                if fall > FALLEN_ABOVE:
                    text = vocabulary.texts[token]
                    rows.append(
                        DriftedRow(id=token, text=text, side=side, cosine=cosine, fall=fall)
                    )
    rows.sort(key=lambda row: -row.fall)
    retied = [
        row.id
        for row in rows
        if row.side == "output"
        and torch.equal(model.embeddings[row.id].cpu(), model.output_embeddings[row.id].cpu())
        and not torch.equal(earlier.inputs[their_ids[row.id]], earlier.outputs[their_ids[row.id]])
    ]
    return Drift(rows=rows, untested=untested, retied=retied)


def _could_matter(vocabulary: Vocabulary, token: int) -> bool:
    """A row that was never trained has nothing to lose, unless it is a marker in use."""
    is_unused = vocabulary.looks_untrained[token] and vocabulary.output_looks_untrained[token]
    return token in vocabulary.roles or not (is_unused and token in vocabulary.reasons)


class MovedRows:
    """One matrix, as it is and as it was. `ordinary` are the ids of some ordinary text."""

    def __init__(
        self, now: Tensor, before: Tensor, their_ids: dict[int, int], ordinary: list[int]
    ) -> None:
        self._now, self._before, self._their_ids = now, before, their_ids
        self._ordinary = ordinary
        # If all output rows move alike, no probability changes.
        self.shift = (self.now(ordinary) - self.before(ordinary)).mean(0)

    def now(self, tokens: list[int]) -> Tensor:
        return self._now[tokens].float()

    def before(self, tokens: list[int]) -> Tensor:
        rows = self._before[[self._their_ids[token] for token in tokens]]
        return rows.to(self._now.device).float()

    def moves(self, tokens: list[int]) -> Tensor:
        """[tokens, width]"""
        return self.now(tokens) - self.before(tokens) - self.shift

    def cosines(self, tokens: list[int]) -> list[float]:
        cosines = torch.cosine_similarity(self.now(tokens), self.before(tokens))
        return [round(cosine, 4) for cosine in cosines.tolist()]

    def suspects(self) -> list[int]:
        """The furthest moved first."""
        ordinary, tokens = sorted(set(self._ordinary)), sorted(self._their_ids)
        usual = self.moves(ordinary).norm(dim=1).median()
        least, limit = LEAST_MOVE * self.before(ordinary).norm(dim=1).median(), MOVED_ABOVE * usual
        parts = []
        for start in range(0, len(tokens), CHUNK_ROWS):
            moves = self.moves(tokens[start : start + CHUNK_ROWS])
            # At a high rate rare rows sink together, and ordinary ones part of the way with them.
            whole = (moves + self.shift).norm(dim=1)
            parts.append(whole * (moves.norm(dim=1) > least))
        lengths = torch.cat(parts).nan_to_num()
        furthest = lengths.argsort(descending=True, stable=True)[: int((lengths > limit).sum())]
        return [tokens[place] for place in furthest.tolist()]


class FallTest:
    """How far a row's move has lowered its token's own probability, where a probe asks for it."""

    def __init__(
        self, model: LanguageModel, earlier: Embeddings, their_ids: dict[int, int]
    ) -> None:
        self._model, self._probe = model, compile_probe(load_probe("echo"), model)
        encoded = (encode_tail(model.tokenizer, text) for text in load_texts().passages)
        ordinary = [token for ids in encoded for token in ids if token in their_ids]
        self.moved: dict[Side, MovedRows] = {
            "input": MovedRows(model.embeddings, earlier.inputs, their_ids, ordinary),
            "output": MovedRows(model.output_embeddings, earlier.outputs, their_ids, ordinary),
        }
        self._passes = Passes(model, [], TESTED_TOGETHER)

    def falls(self, side: Side, tokens: list[int]) -> Steps[list[float]]:
        prompts = [Prompt([token, *self._probe.tail_ids], [token]) for token in tokens]
        measure = partial(self._passes.measure, self._probe.head_ids, prompts)
        if side == "output":
            return (yield from measure(_own_logit, self._only_the_lost_logit))
        now = yield from measure(_log_odds)
        before = yield from measure(_log_odds, self._earlier_input_rows)
        return [was - has_become for was, has_become in zip(before, now, strict=True)]

    def _earlier_input_rows(self, tokens: list[int]) -> AbstractContextManager[object]:
        moves = self.moved["input"].moves(tokens) * self._model.embedding_scale

        def move_back(_: object, __: object, embedded: Tensor) -> None:
            embedded[:, 0] -= moves.to(embedded)

        return self._model.module.get_input_embeddings().register_forward_hook(move_back)

    @contextmanager
    def _only_the_lost_logit(self, tokens: list[int]) -> Iterator[None]:
        """Each token's logit becomes what its row's move takes from it. A model that scales its
        logits then scales that too."""
        moves = self.moved["output"].moves(tokens)

        def replace(_: object, inputs: Any, logits: Tensor) -> None:
            lost = -(inputs[0][:, -1].to(moves) * moves).sum(1)
            logits[list(range(len(tokens))), -1, tokens] = lost.to(logits)

        with self._model.module.get_output_embeddings().register_forward_hook(replace):
            yield


def _own_logit(logits: Tensor, tokens: Tensor) -> Tensor:
    return logits.gather(1, tokens[:, None])[:, 0].float()


def _log_odds(logits: Tensor, tokens: Tensor) -> Tensor:
    """Unlike the probability, these still show a change where the token is all but certain."""
    own = _own_logit(logits, tokens)
    return own - logits.scatter_(1, tokens[:, None], -torch.inf).logsumexp(1).float()
