"""Text that the model writes itself, and the places in it where each token is likeliest.

Most glitch tokens are too rare to turn up in any sample. But the model says at every place how
likely each token is there, so every token gets contexts, and an estimate of its frequency.
"""

from collections.abc import Callable

import numpy as np
import torch

from glitchprober.engine.model.language_model import LanguageModel
from glitchprober.engine.model.rows import Head
from glitchprober.engine.model.tokens import encode
from glitchprober.engine.runs.folder import Arrays
from glitchprober.engine.steps import Steps
from glitchprober.profiles.repair_prompts import load_repair_prompts

PASSAGES, LENGTH, OPENING = 256, 56, 4
BATCH = 64
PLACES = 48  # kept for each token, each in another passage


def write(
    model: LanguageModel, head: Head, margins: tuple[int, int], report: Callable[[int, int], None]
) -> Steps[Arrays]:
    """`ids` [passages × length]; `places` [vocabulary, PLACES] in them, likeliest first, with
    `margins` tokens of the same passage before and after; `share` [vocabulary]."""
    openings = [ids[:OPENING] for ids in encode(model.tokenizer, load_repair_prompts().openings)]
    openings = [ids for ids in openings if len(ids) == OPENING]
    starts = torch.tensor([openings[n % len(openings)] for n in range(PASSAGES)])
    random = torch.Generator().manual_seed(0)
    passages, bests, wheres, shares = [], [], [], []
    for first in range(0, PASSAGES, BATCH):
        ids = starts[first : first + BATCH].to(model.device)
        rows = head.start(len(ids))
        chances = rows.advance(ids).softmax(-1, dtype=torch.float32)
        [rows] = rows.join([rows], room=LENGTH)
        best, where = torch.zeros_like(chances), torch.zeros_like(chances, dtype=torch.uint8)
        for place in range(OPENING, LENGTH):
            shares.append(chances.mean(0).cpu())
            if margins[0] <= place < LENGTH - margins[1]:
                where.masked_fill_(chances > best, place)
                best = torch.maximum(best, chances)
            draws = torch.rand(len(ids), 1, generator=random).to(model.device)
            totals = chances.cumsum(1)
            ids = torch.cat([ids, torch.searchsorted(totals, draws * totals[:, -1:])], 1)
            chances = rows.advance(ids[:, -1:]).softmax(-1, dtype=torch.float32)
            report(first * LENGTH + place * len(ids), PASSAGES * LENGTH)
            yield
        passages.append(ids.cpu())
        bests.append(best.bfloat16().cpu())
        wheres.append(where.clamp(min=margins[0]).cpu())
        shares = [torch.stack(shares).sum(0)]
    chosen = torch.cat(bests).T.contiguous().topk(PLACES).indices
    places = chosen * LENGTH + torch.cat(wheres).T.gather(1, chosen)
    return {
        "ids": torch.cat(passages).flatten().numpy(),
        "places": places.numpy().astype(np.int16),
        "share": (shares[0] / shares[0].sum()).numpy(),
    }
