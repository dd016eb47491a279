"""A model whose weights are in this process."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import torch

from glitchprober.engine.diagnose import intrusion, stopping, tokenizer_fit
from glitchprober.engine.diagnose.backend import Backend
from glitchprober.engine.diagnose.row_hints import RowHints
from glitchprober.engine.diagnose.spelling import Speller
from glitchprober.engine.diagnose.spelling_test import LeanTest
from glitchprober.engine.diagnose.tying import tying_findings
from glitchprober.engine.jobs.progress import Reporter
from glitchprober.engine.model.forward import require_finite
from glitchprober.engine.model.language_model import LanguageModel
from glitchprober.engine.model.rows import Rows
from glitchprober.engine.model.tokens import read_vocabulary
from glitchprober.engine.probes.batching import BEST_POSITIONS, block_size
from glitchprober.engine.probes.decoding import Decoder
from glitchprober.engine.probes.passes import Passes
from glitchprober.engine.probes.replies import Outcome, Screen, Tester, every_row
from glitchprober.engine.records.diagnosis import Finding
from glitchprober.engine.records.probe import Probe
from glitchprober.engine.records.vocabulary import Floats, Vocabulary
from glitchprober.engine.steps import Steps


@dataclass
class _OnDemand:
    """A probe's head goes through the model only once a token is put to that probe."""

    probe: Probe
    decoder: Callable[[], Decoder]

    def test(
        self, ids: list[int], new_screen: Callable[[], Screen] = lambda: every_row
    ) -> Steps[dict[int, Outcome]]:
        if not ids:
            return {}
        return (yield from self.decoder().test(ids, new_screen))


class LocalBackend(Backend):
    model: LanguageModel

    def __init__(
        self,
        model: LanguageModel,
        reporter: Reporter,
        batch_size: int | None = None,
        stored: Vocabulary | None = None,
    ) -> None:
        """`stored` is the vocabulary of a run that is taken up."""
        self.model = self.loaded = model
        self.stop_ids = model.markers.stop_ids
        self._reporter, self._batch_size, self._stored = reporter, batch_size, stored

    @property
    def vocabulary(self) -> Vocabulary:
        return self._stored or read_vocabulary(self.model)

    def decoder(self, probe: Probe) -> Tester:
        return _OnDemand(probe, cache(partial(self.ready_decoder, probe)))

    def ready_decoder(self, probe: Probe) -> Decoder:
        model, texts = self.model, self.vocabulary.texts
        head = model.forward.plain_head(probe.head_ids, probe.longest)
        return Decoder(model, texts, probe, head, self._batch_size, self._reporter.note)

    def scorer(self, probe: Probe) -> Passes:
        most_rows = self._batch_size or BEST_POSITIONS[self.model.device.type]
        return Passes(self.model, probe.suppressed_ids, most_rows)

    def spelling_test(self, speller: Speller, probe: Probe, fillers: list[int]) -> LeanTest:
        return LeanTest(self.vocabulary, speller, probe, self.scorer(probe), fillers)

    def probability_taken(self) -> Steps[Floats | None]:
        return intrusion.probability_taken(self.model)

    def hints(self) -> RowHints:
        return RowHints(self.model, self.vocabulary)

    def config_findings(self, explained: list[int]) -> list[Finding]:
        return [*tokenizer_fit.marker_findings(self.model, explained), *tying_findings(self.model)]

    def block_size(self, probe: Probe) -> Steps[int]:
        yield
        return block_size(probe, self.model)

    def answer(self, prompts: list[list[int]], suppressed_ids: list[int]) -> Steps[list[list[int]]]:
        """Cut short once enough have ended."""
        end_ids = self.model.markers.end_ids
        shortest, longest = min(map(len, prompts)), max(map(len, prompts)) + stopping.REPLY_TOKENS
        differing = (n for n in range(shortest) if len({prompt[n] for prompt in prompts}) > 1)
        head_ids = prompts[0][: next(differing, shortest - 1)]
        rows = self.model.forward.plain_head(head_ids, longest).start(len(prompts))

        # All rows move in step: one whose prompt is longer is fed the rest of it.
        sequences = [list(prompt) for prompt in prompts]
        ended: set[int] = set()
        step = [prompt[len(head_ids) : shortest] for prompt in prompts]
        for place in range(shortest, longest):
            for row, token in enumerate(self._greedy(rows, step, suppressed_ids)):
                if place == len(sequences[row]) and row not in ended:
                    sequences[row].append(token)
                    if token in end_ids:
                        ended.add(row)
            if len(ended) >= stopping.ENDED_SHARE * len(prompts):
                break
            step = [sequence[min(place, len(sequence) - 1) :][:1] for sequence in sequences]
            yield
        return [ids[len(prompt) :] for ids, prompt in zip(sequences, prompts, strict=True)]

    @torch.inference_mode()
    def _greedy(self, rows: Rows, ids: list[list[int]], suppressed_ids: list[int]) -> list[int]:
        logits = rows.advance(torch.tensor(ids, device=self.model.device))
        logits[:, suppressed_ids] = -torch.inf
        best, tokens = logits.max(-1)
        require_finite(best)
        return tokens.tolist()
