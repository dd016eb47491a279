"""Contexts for a token: an opening, the token, and how its teacher goes on from there."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from glitchprober.engine.model.rows import Head, Rows
from glitchprober.engine.model.tokens import encode
from glitchprober.engine.repair.embedding.output_layer import OutputLayer, States
from glitchprober.engine.repair.embedding.teachers import Teacher
from glitchprober.engine.repair.embedding.writing import Predictions, write
from glitchprober.engine.repair.patch import Patch, PatchedRows
from glitchprober.engine.repair.streams import Stream
from glitchprober.engine.settings import ContextShape, TrainingSettings
from glitchprober.engine.steps import Steps
from glitchprober.profiles.repair_prompts import load_repair_prompts

OPENING = 4  # tokens that a passage is given
HELD_OUT_EVERY = 4  # of the passages, and of a token's occurrences in the user's text


@dataclass(frozen=True)
class Passages:
    """Ordinary text, as the model writes it or as the user gave it."""

    predictions: Predictions
    starts: dict[int, Rows]  # by length: the passages up to there, already read

    def numbers(self, held_out: bool) -> Tensor:
        numbers = torch.arange(len(self.predictions.hidden))
        return numbers[(numbers % HELD_OUT_EVERY == 0) == held_out]

    def states(self, held_out: bool) -> States:
        chosen = self.predictions[self.numbers(held_out)]
        return States(chosen.hidden, chosen.log_totals).flat()


class Contexts(NamedTuple):
    """Rows of one shape, each for one token of a block."""

    openings: Rows
    opening_of: Tensor  # [rows]
    owners: Tensor  # [rows]: places in the block
    teacher: Predictions

    def part(self, rows: Tensor) -> "Contexts":
        return Contexts(self.openings, self.opening_of[rows], self.owners[rows], self.teacher[rows])


class Occurrence(NamedTuple):
    owner: int  # the token's place in the block
    opening: int
    following: list[int]  # tokens that are known to follow


def write_passages(
    layer: OutputLayer, head: Head, settings: TrainingSettings, keep: Stream, seed: int
) -> Steps[Passages]:
    """Up to half of them are the user's text."""
    count = HELD_OUT_EVERY * settings.contexts
    lengths = sorted({shape.before for shape in settings.shapes})
    encoded = encode(layer.model.tokenizer, load_repair_prompts().openings)
    openings = [ids[:OPENING] for ids in encoded if len(ids) >= OPENING]
    texts = [openings[number % len(openings)] for number in range(count)]
    if kept := min(count // 2, len(keep.ids) // lengths[-1]):
        places = np.random.default_rng(seed).integers(len(keep.ids), size=kept)
        texts[-kept:] = keep.around(places, 0, lengths[-1]).tolist()
    rows, random = head.start(count), torch.Generator().manual_seed(seed)
    parts, starts = [], {}
    prompts, done = [text[:OPENING] for text in texts], OPENING
    for length in lengths:
        forced = [text[done:] for text in texts]
        part = yield from write(layer, rows, prompts, forced, length + 1 - done, random)
        parts.append(part)
        starts[length] = rows.fork(list(range(count)))
        prompts, done = part.next_ids[:, -1:].tolist(), length + 1
    return Passages(Predictions.join(parts), starts)


@dataclass(frozen=True)
class ContextWriter:
    """Its methods give the contexts to train on, and those that are held out."""

    layer: OutputLayer
    teachers: list[Teacher]
    reference: Patch  # under which the teachers read
    random: torch.Generator

    def from_passages(
        self, passages: Passages, shape: ContextShape
    ) -> Steps[tuple[Contexts, Contexts]]:
        """Each token gets the openings that suit it best."""
        suitability, chosen = self._suitability(passages, shape.before), []
        for held_out, count in (
            (False, shape.contexts),
            (True, -(-shape.contexts // HELD_OUT_EVERY)),
        ):
            numbers = passages.numbers(held_out)
            chosen.append(numbers[suitability[:, numbers].topk(count).indices.cpu()])
        occurrences = [
            Occurrence(owner, opening, [])
            for owner, openings in enumerate(torch.cat(chosen, 1).tolist())
            for opening in openings
        ]
        contexts = yield from self._continue(passages.starts[shape.before], occurrences, shape)
        return _split(contexts, contexts.opening_of % HELD_OUT_EVERY == 0)

    def from_kept_text(
        self, head: Head, keep: Stream, shape: ContextShape
    ) -> Steps[tuple[Contexts, Contexts] | None]:
        """From the tokens' occurrences in the user's text, if there are any."""
        occurrences: list[Occurrence] = []
        openings: list[list[int]] = []
        held_out = []
        for owner, teacher in enumerate(self.teachers):
            places = keep.places(teacher.token)
            order = torch.randperm(len(places), generator=self.random)[: shape.contexts].tolist()
            stretches = keep.around(places[order], shape.before, shape.after).tolist()
            for number, ids in enumerate(stretches):
                occurrences.append(Occurrence(owner, len(openings), ids[shape.before + 1 :]))
                openings.append(ids[: shape.before])
                held_out.append(number % HELD_OUT_EVERY == 1)
        if not occurrences:
            return None
        read = head.start(len(openings))
        with torch.no_grad():
            self.layer.hidden(read, torch.tensor(openings, device=self.layer.model.device), 1)
        contexts = yield from self._continue(read, occurrences, shape)
        return _split(contexts, torch.tensor(held_out)[contexts.opening_of])

    def _suitability(self, passages: Passages, length: int) -> Tensor:
        """[tokens, passages]: the odds of each teacher's first token after that much of each."""
        layer, predictions = self.layer, passages.predictions
        firsts = torch.tensor([t.ids[0] for t in self.teachers], device=layer.model.device)
        place = length - OPENING
        states = States(predictions.hidden[:, place], predictions.log_totals[:, place])
        return layer.log_odds(firsts, layer.rows(firsts), states)

    def _continue(
        self, openings: Rows, occurrences: list[Occurrence], shape: ContextShape
    ) -> Steps[Contexts]:
        occurrences = sorted(occurrences, key=lambda each: -len(self.teachers[each.owner].ids))
        owners = [each.owner for each in occurrences]
        opening_of = [each.opening for each in occurrences]
        prompts = [self.teachers[owner].ids for owner in owners]
        [read] = openings.join([openings.fork(opening_of)], room=len(prompts[0]) + shape.after)
        begun = torch.zeros(len(owners), 1, dtype=torch.bool, device=self.layer.model.device)
        rows = PatchedRows(self.reference, read, begun)
        forced = [each.following for each in occurrences]
        teacher = yield from write(self.layer, rows, prompts, forced, shape.after, self.random)
        return Contexts(openings, torch.tensor(opening_of), torch.tensor(owners), teacher)


def _split(contexts: Contexts, held_out: Tensor) -> tuple[Contexts, Contexts]:
    return contexts.part(~held_out), contexts.part(held_out)
