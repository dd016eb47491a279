"""Tests a token's input row and its output row apart, against its spelling in other tokens.

Copying a token takes both rows. But shown the token, a model that reads it leans toward its
spelling, whatever the output row; and shown the spelling, a model that can write the token leans
toward its id, whatever the input row. A lean is a logit's height above the vocabulary's median, in
standard deviations, so that it means the same in every model.
"""

from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from glitchprober.engine.diagnose.spelling import Speller
from glitchprober.engine.probes.passes import Passes, Prompt
from glitchprober.engine.records.probe import Probe
from glitchprober.engine.records.vocabulary import Vocabulary
from glitchprober.engine.steps import Steps

# Where sound and damaged rows part on planted faults.
READS_ABOVE, WRITES_ABOVE = 1.7, 2.5
LEAST_SPREAD = 0.1  # the mean row's lean hardly varies
SAMPLED_LOGITS = 1024
QUARTILES_APART = 1.35  # standard deviations


class SpellingTest(Protocol):
    def reading(self, tokens: list[int]) -> Steps[dict[int, float]]: ...

    def writing(self, tokens: list[int]) -> Steps[dict[int, float]]: ...


class LeanTest:
    def __init__(
        self,
        vocabulary: Vocabulary,
        speller: Speller,
        probe: Probe,
        passes: Passes,
        fillers: list[int],
    ) -> None:
        """`fillers` are common words, to show in place of a token."""
        self._speller, self._probe, self._passes, self._fillers = speller, probe, passes, fillers
        ids = np.flatnonzero(vocabulary.testable())
        self._sample = torch.from_numpy(ids[:: len(ids) // SAMPLED_LOGITS + 1].copy())
        self._usual: tuple[Tensor, Tensor] | None = None  # each id's mean lean, and its spread

    def reading(self, tokens: list[int]) -> Steps[dict[int, float]]:
        """How much more the model leans toward the spelling after the token than after another
        word. A token without a spelling stands for its own."""
        answers = [self._speller.spell(token) or [token] for token in tokens]
        shown = [*tokens, *self._fillers[:1] * len(tokens)]
        leans = yield from self._leans([[token] for token in shown], answers * 2)
        return {token: leans[n] - leans[len(tokens) + n] for n, token in enumerate(tokens)}

    def writing(self, tokens: list[int]) -> Steps[dict[int, float]]:
        """How far the lean toward a token rises after its spelling, in standard deviations of that
        lean after other words. So any damaged row gives about 0 ± 1. Tokens without a spelling
        are left out."""
        spellings = {token: pieces for token in tokens if (pieces := self._speller.spell(token))}
        if not spellings:
            return {}
        if self._usual is None:
            self._usual = yield from self._usual_leans()
        answers = [[token] for token in spellings]
        leans = torch.tensor((yield from self._leans(list(spellings.values()), answers)))
        mean, spread = (values[list(spellings)] for values in self._usual)
        rises = ((leans - mean) / spread).nan_to_num()
        rises[leans <= 0] = 0  # however far it rose, most of the vocabulary is still likelier
        return dict(zip(spellings, rises.tolist(), strict=True))

    def _usual_leans(self) -> Steps[tuple[Tensor, Tensor]]:
        spellings = [self._speller.spell(word) or [word] for word in self._fillers]
        prompts = [ids + self._probe.tail_ids for ids in spellings]
        logits = yield from self._passes.logits(self._probe.head_ids, prompts)
        median, spread = self._scale(logits)
        leans = (logits - median[:, None]) / spread[:, None]
        return leans.mean(0), leans.std(0).clamp(min=LEAST_SPREAD)

    def _leans(self, shown: list[list[int]], answers: list[list[int]]) -> Steps[list[float]]:
        def lean(logits: Tensor, tokens: Tensor) -> Tensor:
            median, spread = self._scale(logits)
            own = logits.gather(1, tokens[:, None])[:, 0]
            return ((own - median) / spread).nan_to_num(neginf=0)  # a suppressed token

        probe = self._probe
        prompts = [Prompt(ids + probe.tail_ids, a) for ids, a in zip(shown, answers, strict=True)]
        return self._passes.measure(probe.head_ids, prompts, lean)

    def _scale(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's median and standard deviation, by its quartiles: a few logits may be wild."""
        ordered = logits[:, self._sample.to(logits.device)].float().sort().values
        low, median, high = (ordered[:, ordered.shape[1] * n // 4] for n in (1, 2, 3))
        return median, ((high - low) / QUARTILES_APART).clamp(min=1e-6)
