"""The tests that read probabilities, with the few that a server gives."""

from itertools import accumulate, pairwise

import numpy as np

from glitchprober.engine.backends.server.server import MOST_TOP, Server, without
from glitchprober.engine.diagnose import intrusion
from glitchprober.engine.diagnose.spelling import Speller
from glitchprober.engine.model.language_model import Tokenized
from glitchprober.engine.probes.passes import Prompt
from glitchprober.engine.probes.prompts import encode_head
from glitchprober.engine.records.probe import Probe
from glitchprober.engine.records.vocabulary import Floats
from glitchprober.engine.steps import Steps

NATS_PER_LEAN = 2.5  # the logits' standard deviation, which a server does not give
PASSAGE_STEP = 7  # every seventh position is read
FOLLOWS_TEXT_ABOVE = 0.25  # of the positions, with the right token among the likeliest


class ServerScorer:
    def __init__(self, server: Server, suppressed_ids: list[int]) -> None:
        self._server, self._suppressed_ids = server, suppressed_ids

    def logprobs(self, head_ids: list[int], prompts: list[Prompt]) -> Steps[list[float]]:
        given = [head_ids + p.ids + p.answer[:n] for p in prompts for n in range(len(p.answer))]
        tokens = [token for prompt in prompts for token in prompt.answer]
        found = yield from self._server.logprobs(given, tokens, self._suppressed_ids)
        ends = accumulate((len(prompt.answer) for prompt in prompts), initial=0)
        return [sum(found[start:end]) for start, end in pairwise(ends)]

    def logprobs_after(
        self, head_ids: list[int], ids: list[int], tokens: list[int]
    ) -> Steps[list[float]]:
        return self.logprobs(head_ids, [Prompt(ids, [token]) for token in tokens])


class ServerSpellingTest:
    """As in spelling_test.py, with a rise in log-probability for the rise in lean."""

    def __init__(self, scorer: ServerScorer, speller: Speller, probe: Probe, filler: int) -> None:
        self._scorer, self._speller, self._probe, self._filler = scorer, speller, probe, filler

    def reading(self, tokens: list[int]) -> Steps[dict[int, float]]:
        return self._rises({t: Prompt([t], self._speller.spell(t) or [t]) for t in tokens})

    def writing(self, tokens: list[int]) -> Steps[dict[int, float]]:
        spellings = {token: self._speller.spell(token) for token in tokens}
        return self._rises({t: Prompt(pieces, [t]) for t, pieces in spellings.items() if pieces})

    def _rises(self, prompts: dict[int, Prompt]) -> Steps[dict[int, float]]:
        tail, count = self._probe.tail_ids, len(prompts)
        shown = [Prompt(prompt.ids + tail, prompt.answer) for prompt in prompts.values()]
        other = [Prompt([self._filler, *tail], prompt.answer) for prompt in prompts.values()]
        found = yield from self._scorer.logprobs(self._probe.head_ids, shown + other)
        return {t: (found[n] - found[count + n]) / NATS_PER_LEAN for n, t in enumerate(prompts)}


def probability_taken(server: Server, model: Tokenized) -> Steps[Floats | None]:
    """As in intrusion.py, from the likeliest tokens at some of the positions. A token counts if it
    is among them at a quarter of those."""
    head_ids = encode_head(model, "\n")
    cuts = [
        (head_ids + passage[:end], passage[end])
        for passage in intrusion.encoded_passages(model)
        for end in range(PASSAGE_STEP, len(passage), PASSAGE_STEP)
    ]
    completions = yield from server.complete([prompt for prompt, _ in cuts], 1, [], MOST_TOP)
    tops = [completion.tops[0] if completion.tops else {} for completion in completions]
    taken = np.zeros(model.rows, dtype=np.float32)
    hijackers: list[int] = []
    while True:  # one intruder may hide another
        means, counts = np.zeros_like(taken), np.zeros_like(taken)
        for top in (without(top, hijackers) for top in tops):
            ids = [token for token in top if token < model.rows]
            means[ids] += np.exp([top[token] for token in ids]) / len(tops)
            counts[ids] += 1
        taken = np.maximum(taken, means * (counts >= len(tops) / 4))
        found = np.flatnonzero(means > intrusion.HIJACKS_ABOVE).tolist()
        if not found or len(hijackers) + len(found) > MOST_TOP / 2:
            break
        hijackers += found
    followed = sum(right in top for (_, right), top in zip(cuts, tops, strict=True))
    return taken if followed > FOLLOWS_TEXT_ABOVE * len(cuts) else None
