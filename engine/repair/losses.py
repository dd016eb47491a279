"""What a patch does to the loss on real text that the repair never saw."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from glitchprober.engine.errors import InputError
from glitchprober.engine.model.language_model import LanguageModel
from glitchprober.engine.model.tokens import decode
from glitchprober.engine.probes.prompts import compile_probe
from glitchprober.engine.repair.patch import Patch, PatchedHead, head_for
from glitchprober.engine.repair.setup import RepairSetup
from glitchprober.engine.repair.streams import Stream
from glitchprober.engine.runs.scorecards import Harm
from glitchprober.engine.steps import Steps
from glitchprober.profiles.probe import SLOT, ProbeSpec

WINDOWS, FEWER_WINDOWS, WINDOW_TOKENS = 12, 3, 96  # of each text
OCCURRENCES, LEAD_IN = 150, 20
POSITIONS, LOGITS = 768, 1 << 26  # at most, in one pass


@dataclass(frozen=True)
class Sample:
    """Text behind one head: passages, and stretches that end in a patched token and the next."""

    head_ids: list[int]
    passages: list[str]
    occurrences: list[list[int]]


def samples(
    setup: RepairSetup, texts: dict[str, list[str]], ids: list[int], changes_all_text: bool
) -> dict[str, Sample]:
    """Each text plain, and all of them together inside the chat template. A text without the
    tokens loses only the probability that they take, for which fewer passages do."""
    random, found = np.random.default_rng(0), {}
    for name, pieces in texts.items():
        stream = Stream.of(setup.model, pieces)
        if len(stream.ids) <= WINDOW_TOKENS:
            continue  # some builds of Python ship no source
        starts = random.integers(len(stream.ids) - WINDOW_TOKENS, size=WINDOWS)
        places = random.permutation(np.flatnonzero(np.isin(stream.ids, ids)))[:OCCURRENCES]
        if not len(places) and not changes_all_text:
            starts = starts[:FEWER_WINDOWS]
        passages = stream.around(starts, 0, WINDOW_TOKENS - 1).tolist()
        found[name] = Sample(
            setup.text_start,
            decode(setup.model.tokenizer, passages),
            stream.around(places, LEAD_IN, 1).tolist(),
        )
    if found and (head_ids := _chat_head(setup)):
        found["chat"] = Sample(
            head_ids,
            [passage for sample in found.values() for passage in sample.passages[::2]],
            [stretch for sample in found.values() for stretch in sample.occurrences[::2]],
        )
    return found


def harm(setup: RepairSetup, patch: Patch, sample: Sample) -> Steps[Harm]:
    """Losses are summed over the same characters, so another tokenization compares per byte."""
    totals, afters = [], []
    newline = setup.text_start[-1:]  # so that the first token has a loss too
    for side in (Patch(setup.model, []), patch):
        head = head_for(side, sample.head_ids)
        passages = [newline + ids for ids in side.encode(sample.passages)]
        stretches = [side.spell(ids[:-1]) + ids[-1:] for ids in sample.occurrences]
        total = after = 0.0
        for loss in _losses(head, passages, last=None, model=setup.model):
            total += loss
            yield
        for loss in _losses(head, stretches, last=1, model=setup.model):
            after += loss
            yield
        totals.append(total)
        afters.append(after)
    count = len(sample.occurrences)
    return Harm(
        loss_ratio=totals[1] / totals[0],
        after_patch_nats=(afters[1] - afters[0]) / max(count, 1),
        occurrences=count,
    )


def _losses(
    head: PatchedHead, sequences: list[list[int]], last: int | None, model: LanguageModel
) -> Iterator[float]:
    """Sums for batches: over each sequence's last token, or over all but its first."""
    sequences = sorted(sequences, key=len, reverse=True)
    positions = POSITIONS if last else min(POSITIONS, LOGITS // model.rows)
    device = model.device
    while sequences:
        length = len(sequences[0])
        batch = sequences[: max(1, positions // length)]
        batch = [ids for ids in batch if len(ids) == length] if last else batch
        sequences = sequences[len(batch) :]
        ids = torch.tensor([row + [-100] * (length - len(row)) for row in batch], device=device)
        with torch.no_grad():
            logits = head.start(len(ids)).run(ids[:, :-1].clamp(min=0), last or length - 1)
            targets = ids[:, -logits.shape[1] :].flatten()
            loss = torch.nn.functional.cross_entropy(
                logits.flatten(0, 1).float(), targets, reduction="sum"
            )
        yield float(loss)


def _chat_head(setup: RepairSetup) -> list[int] | None:
    """A conversation up to the start of the model's answer."""
    if not setup.model.tokenizer.chat_template:
        return None
    spec = ProbeSpec(name="chat", template=f"Go on with the text{SLOT}.", chat=True)
    try:
        probe = compile_probe(spec, setup.model)
    except InputError:
        return None
    return probe.head_ids + probe.tail_ids
