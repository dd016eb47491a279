"""The scan: Algorithm 1 of the paper, a block at a time."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from engine.detect.classifier import Classifier
from engine.detect.pace import Pace
from engine.detect.screening import Screening
from engine.detect.strategies import STRATEGIES
from engine.model.decoding import Decoder, Outcome, Screen
from engine.model.hardware import used_memory
from engine.progress import Exchange, Reporter
from engine.runs.folder import Run, chunk, pack
from engine.runs.manifest import Block, BlockStage
from engine.runs.results import Results
from engine.steps import Steps
from engine.vocabulary import Verdict

RECENT = 12


class Scan:
    def __init__(
        self,
        run: Run,
        decoder: Decoder,
        confirmation: list[Decoder],
        screening: Screening | None,
        reporter: Reporter,
    ) -> None:
        self._run, self._reporter = run, reporter
        self._decoder, self._confirmation, self._screening = decoder, confirmation, screening
        self._device = decoder.model.device
        self._strategy = STRATEGIES[run.manifest.settings.strategy]
        self._results = Results(run)
        self._classifier = screening and Classifier(self._results, screening, self._device)
        self._pace = Pace(run.manifest.blocks, self._results.labelled, reporter)

    def steps(self) -> Steps[None]:
        yield from self._stage("suspects")
        yield from self._stage("sample")
        if classifier := self._classifier:
            classifier.start()
            if classifier.obstacle:
                self._reporter.note(f"No classifier: {classifier.obstacle}. Every token is tested.")
                self._screening = self._classifier = None
            elif self._strategy.flagged_only:
                yield from self._wait_for(classifier)
        yield from self._stage("screen")
        if classifier:
            yield from self._wait_for(classifier)

    def _wait_for(self, classifier: Classifier) -> Steps[None]:
        self._reporter.stage("classify", 0, 1)
        yield from classifier.wait()
        self._reporter.stage("classify", 1, 1)

    def _stage(self, stage: BlockStage) -> Steps[None]:
        for index, block in enumerate(self._run.manifest.blocks):
            if block.stage != stage:
                continue
            screening = self._screening if stage != "suspects" else None
            if screening and screening.has(index):
                screening = screening if self._decides(block) else None
            elif screening and index in self._results.labelled:
                yield from self._block(index, block, screening)  # for its features alone
            if index not in self._results.labelled:
                yield from self._block(index, block, screening)
                self._pace.finish(block)
                if self._classifier:
                    yield from self._classifier.catch_up()
            yield

    def _decides(self, block: Block) -> bool:
        """Whether the SVM chooses which of this block's tokens are tested."""
        return self._strategy.flagged_only and block.stage == "screen"

    def _block(self, index: int, block: Block, screening: Screening | None) -> Steps[None]:
        """Screens, tests and confirms a block, then checkpoints it."""
        is_new = index not in self._results.labelled
        outcomes = yield from self._decoder.test(
            block.ids, lambda: self._screen(block, screening, is_new)
        )
        self._show(outcomes)
        verdicts, replies = yield from self._grade(outcomes)
        if screening:
            screening.save(index)
        if is_new:
            self._run.write(
                chunk("labels", index),
                ids=np.array(list(verdicts), dtype=np.int64),
                verdicts=np.array(list(verdicts.values()), dtype=np.int8),
                replies=pack(list(replies.values())),
            )
            self._results.refresh_chunks()

    def _screen(self, block: Block, screening: Screening | None, is_new: bool) -> Screen:
        """Takes each batch's features, and chooses its rows to test: never one with a verdict."""
        untested, seen = ~self._results.tested & is_new, 0

        def screen(ids: list[int], first_pass: Callable[[], Tensor]) -> list[bool]:
            nonlocal seen
            wanted = untested[ids]
            if screening:
                features = screening.take(ids, first_pass)
                if self._classifier and self._decides(block):
                    wanted &= self._classifier.flags(features)
            else:
                first_pass()
            seen += len(ids) * is_new
            self._pace.advance(block, seen)
            self._reporter.update(memory=used_memory(self._device))
            return list(wanted)

        if screening:
            screening.begin()
        self._pace.advance(block, 0)
        return screen

    def _grade(
        self, outcomes: dict[int, Outcome]
    ) -> Steps[tuple[dict[int, Verdict], dict[int, list[str]]]]:
        """Puts each failure to the confirmation probes, until it passes one."""
        ids = sorted(outcomes)
        verdicts = {i: Verdict.normal if outcomes[i].passed else Verdict.fragile for i in ids}
        replies = {token: [outcomes[token].reply] for token in ids}
        failing = [token for token in ids if not outcomes[token].passed]
        for decoder in self._confirmation:
            opinions = yield from decoder.test(failing)
            for token in failing:
                replies[token].append(opinions[token].reply)
            failing = [token for token in failing if not opinions[token].passed]
        if self._confirmation:
            verdicts |= dict.fromkeys(failing, Verdict.glitch)
        return verdicts, replies

    def _show(self, outcomes: dict[int, Outcome]) -> None:
        """A spread of the block's tokens, with some failures among them."""
        failed = [token for token, outcome in outcomes.items() if not outcome.passed]
        passed = [token for token, outcome in outcomes.items() if outcome.passed]
        picks = [t for ids in (failed, passed) for t in ids[:: -(-2 * len(ids) // RECENT) or 1]]
        recent = [Exchange(id=t, reply=outcomes[t].reply, passed=outcomes[t].passed) for t in picks]
        self._reporter.update(recent=tuple(sorted(recent, key=lambda exchange: exchange.id)))
