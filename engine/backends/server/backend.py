"""A scan's view of a server."""

import math
import time

import numpy as np

from glitchprober.engine.backends.server import scoring
from glitchprober.engine.backends.server.decoding import ServerDecoder
from glitchprober.engine.backends.server.served_model import ServedModel
from glitchprober.engine.backends.server.server import Server
from glitchprober.engine.diagnose.backend import Backend
from glitchprober.engine.diagnose.spelling import Speller
from glitchprober.engine.diagnose.spelling_test import SpellingTest
from glitchprober.engine.diagnose.stopping import REPLY_TOKENS
from glitchprober.engine.model.source import Source
from glitchprober.engine.probes.passes import Prompt
from glitchprober.engine.probes.replies import Judge
from glitchprober.engine.records.probe import Probe
from glitchprober.engine.records.vocabulary import Floats, Vocabulary
from glitchprober.engine.runs.results import Results
from glitchprober.engine.steps import Steps

# Blocks are long, since the tests that follow a failure push the probe out of the server's cache.
BLOCK_SECONDS, BLOCK_LIMITS, TIMED = 30, (64, 16384), 64
RETESTED = 16  # of a run's worst tokens, and as many of the others
CHANGED_ABOVE = 0.5  # in one token's probability; rounding moves it by about 0.1


class ServerBackend(Backend):
    model: ServedModel

    def __init__(
        self, server: Server, source: Source, model: ServedModel, vocabulary: Vocabulary
    ) -> None:
        self._server, self._vocabulary = server, vocabulary
        self.source, self.model = source, model
        self.stop_ids = list(model.stop_ids)

    @property
    def vocabulary(self) -> Vocabulary:
        return self._vocabulary

    def decoder(self, probe: Probe) -> ServerDecoder:
        judge = Judge(probe, self.model.tokenizer, self.vocabulary.texts)
        return ServerDecoder(self._server, judge)

    def scorer(self, probe: Probe) -> scoring.ServerScorer:
        return scoring.ServerScorer(self._server, probe.suppressed_ids)

    def spelling_test(self, speller: Speller, probe: Probe, fillers: list[int]) -> SpellingTest:
        return scoring.ServerSpellingTest(self.scorer(probe), speller, probe, fillers[0])

    def probability_taken(self) -> Steps[Floats | None]:
        return scoring.probability_taken(self._server, self.model)

    def answer(self, prompts: list[list[int]], suppressed_ids: list[int]) -> Steps[list[list[int]]]:
        """What the server does at the end of a turn corrects `stop_ids`."""
        replies, end_ids = [], self.model.markers.end_ids
        for reply in (yield from self._server.complete(prompts, REPLY_TOKENS, suppressed_ids)):
            ids, stop = reply.ids, reply.ids[-1:] if reply.has_stopped else []
            passed = [token for token in ids[:-1] if token in end_ids]
            self.stop_ids = sorted({*self.stop_ids, *stop}.difference(passed))
            replies.append(ids[: ids.index(passed[0]) + 1] if passed else ids)
        return replies

    def block_size(self, probe: Probe) -> Steps[int]:
        """From the server's pace on a few tokens."""
        tokens = np.flatnonzero(self.vocabulary.testable())[-2 * TIMED :].tolist()
        prompts = [[*probe.head_ids, token, *probe.tail_ids] for token in tokens]
        yield from self._server.complete(prompts[::2], 1, probe.suppressed_ids)  # fills its caches
        began = time.monotonic()
        yield from self._server.complete(prompts[1::2], 1, probe.suppressed_ids)
        rate = len(prompts) / 2 / max(time.monotonic() - began, 1e-3)
        return int(np.clip(rate * BLOCK_SECONDS, *BLOCK_LIMITS))

    def is_as_scanned(self, results: Results) -> Steps[bool]:
        """A server may have other weights under the same name, such as the repaired ones."""
        order = results.worst_first()
        order, probe = order[results.tested[order]], results.manifest.probe
        spread = order[:: len(order) // RETESTED + 1]
        tokens = sorted({*order[:RETESTED].tolist(), *spread.tolist()})
        prompts = [Prompt([token, *probe.tail_ids], [token]) for token in tokens]
        logprobs = yield from self.scorer(probe).logprobs(probe.head_ids, prompts)
        pairs = zip(map(math.exp, logprobs), results.probabilities[tokens], strict=True)
        return all(abs(now - then) < CHANGED_ABOVE for now, then in pairs)
