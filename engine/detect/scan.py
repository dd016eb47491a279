"""The scan: Algorithm 1 of the paper, a block at a time."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from glitchprober.engine.detect.classifier import Classifier
from glitchprober.engine.detect.pace import Pace
from glitchprober.engine.detect.screening import Screening
from glitchprober.engine.detect.strategies import STRATEGIES, Search, chosen_ids
from glitchprober.engine.diagnose.backend import Backend
from glitchprober.engine.diagnose.examiner import Examiner, confirm
from glitchprober.engine.errors import JobError
from glitchprober.engine.jobs.progress import Exchange, Reporter
from glitchprober.engine.model.hardware import used_memory
from glitchprober.engine.probes.replies import FirstStep, Outcome, Screen, Tester
from glitchprober.engine.records.diagnosis import Diagnosis
from glitchprober.engine.records.vocabulary import Flags, Ids, Verdict
from glitchprober.engine.runs.folder import Arrays, Run, chunk, pack
from glitchprober.engine.runs.manifest import Block, BlockStage
from glitchprober.engine.runs.results import Results
from glitchprober.engine.settings import Settings
from glitchprober.engine.steps import Steps

RECENT = 12


class Workers:
    """The processes that share a scan's blocks. This one is alone."""

    def execution(self, settings: Settings) -> Settings:
        """How this process is to run."""
        return settings

    def deal(self, run: Run, blocks: list[int], with_features: bool) -> Iterator[int]:
        """Those of `blocks` that fall to this process."""
        return iter(blocks)

    def gather(self) -> Steps[None]:
        """Waits until the others have stored theirs."""
        yield


class Scan:
    def __init__(
        self,
        run: Run,
        backend: Backend,
        decoder: Tester,
        confirmation: list[Tester],
        examiner: Examiner | None,
        screening: Screening | None,
        reporter: Reporter,
    ) -> None:
        self._run, self._reporter = run, reporter
        self._decoder, self._confirmation, self._screening = decoder, confirmation, screening
        self._examiner, self._backend = examiner, backend
        self._strategy = STRATEGIES[run.manifest.settings.strategy]
        self._results = Results(run)
        self._classifier = screening and Classifier(self._results, screening, screening.device)
        self._pace = Pace(self._results, reporter)

    def steps(self, workers: Workers) -> Steps[None]:
        if self._strategy.search:
            yield from self._hunt(self._strategy.search)
        yield from self._stage("suspects", workers)
        yield from self._stage("sample", workers)
        if classifier := self._classifier:
            classifier.start()
            if classifier.obstacle:
                self._reporter.note(f"No classifier: {classifier.obstacle}. Every token is tested.")
                self._screening = self._classifier = None
            elif self._strategy.flagged_only:
                yield from self._wait_for(classifier)
        yield from self._stage("screen", workers)
        if classifier:
            yield from self._wait_for(classifier)
        self._pace.record_cost()

    def help_with(self, blocks: Iterator[int]) -> Steps[None]:
        """As a worker for the process that owns the run."""
        if self._classifier and self._strategy.flagged_only and self._results.training:
            self._classifier.start()
        for index in blocks:
            yield from self._complete(index)

    def _wait_for(self, classifier: Classifier) -> Steps[None]:
        self._reporter.stage("classify", 0, 1)
        yield from classifier.wait()
        self._reporter.stage("classify", 1, 1)

    def _stage(self, stage: BlockStage, workers: Workers) -> Steps[None]:
        blocks = self._run.manifest.blocks
        indices = [index for index, block in enumerate(blocks) if block.stage == stage]
        # Other processes can begin only once there is a PCA.
        own = [index for index in indices if blocks[index].fits_pca or stage == "suspects"]
        shared = [index for index in indices if not blocks[index].fits_pca and stage != "suspects"]
        yield from self._complete_each(own)
        if shared:
            yield from self._complete_each(workers.deal(self._run, shared, bool(self._screening)))
            yield from workers.gather()
            self._results.refresh_chunks()
            if not self._results.labelled.issuperset(shared):
                raise JobError(f"Not all workers' blocks are in {self._run.path}. Resume the scan.")
            self._pace.finish(blocks[shared[-1]])

    def _complete_each(self, blocks: Iterable[int]) -> Steps[None]:
        for index in blocks:
            if (yield from self._complete(index)):
                self._pace.finish(self._run.manifest.blocks[index])
                if self._classifier:
                    yield from self._classifier.catch_up()

    def _complete(self, index: int) -> Steps[bool]:
        """Computes whatever a block lacks. Says whether that was its labels."""
        block, is_new = self._run.manifest.blocks[index], index not in self._results.labelled
        screening = self._screening if block.stage != "suspects" else None
        if screening and screening.has(index) and not (is_new and self._decides(block)):
            screening = None
        if is_new or screening:
            yield from self._block(index, block, screening)
        yield
        return is_new

    def _hunt(self, search: Search) -> Steps[None]:
        """A resumed hunt takes the same turns, and finds their tokens tested."""
        results, manifest = self._results, self._run.manifest
        model, settings = self._backend.loaded, manifest.settings
        assert model is not None
        size = settings.block_size or (yield from self._backend.block_size(manifest.probe))
        free = [index for index in range(len(manifest.blocks)) if index not in results.labelled]

        def failed(ids: Ids) -> Steps[Flags]:
            while len(new := ids[~results.tested[ids]]) and free:
                block = Block(stage="hunt", ids=new[: size if free[1:] else None].tolist())
                yield from self._block(free.pop(0), block, None)
                self._pace.finish(block)
            return results.failed[ids]

        ids = chosen_ids(settings, results.vocabulary)
        if len(ids):
            yield from search(model.embeddings, ids, settings.seed, failed)
        for index in free:
            yield from self._block(index, manifest.blocks[index], None)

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
        labels = yield from self._grade(outcomes)
        if screening:
            screening.save(index)
        if is_new:
            self._run.write(chunk("labels", index), **labels)
            self._results.refresh_chunks()

    def _screen(self, block: Block, screening: Screening | None, is_new: bool) -> Screen:
        """Takes each batch's features, and chooses its rows to test: never one with a verdict."""
        untested, seen = ~self._results.tested & is_new, 0

        def screen(ids: list[int], first_pass: Callable[[], FirstStep]) -> list[bool]:
            nonlocal seen
            wanted = untested[ids]
            if screening:
                features = screening.take(ids, first_pass)
                if self._classifier and self._decides(block):
                    wanted &= self._classifier.flags(features)
            else:
                first_pass()
            seen += len(ids) * is_new
            self._pace.advance(block, seen, self._memory())
            return list(wanted)

        if screening:
            screening.begin()
        self._pace.advance(block, 0, self._memory())
        return screen

    def _memory(self) -> int:
        return used_memory(self._backend.loaded.device) if self._backend.loaded else 0

    def _grade(self, outcomes: dict[int, Outcome]) -> Steps[Arrays]:
        """A failure is a glitch if the token is broken. Without an examiner, as in a run of
        format 1, it is one if it fails every confirmation probe."""
        evidence = {token: [outcomes[token]] for token in sorted(outcomes)}
        diagnoses: dict[int, Diagnosis] = {}
        broken: list[int] = []
        if self._examiner:
            diagnoses = yield from self._examiner.examine(evidence)
            broken = [token for token, diagnosis in diagnoses.items() if diagnosis.cause]
        elif self._confirmation:
            failed = [token for token in evidence if not outcomes[token].passed]
            broken = yield from confirm(self._confirmation, evidence, failed, _has_passed)
        ids = np.array(list(evidence), dtype=np.int64)
        verdicts = np.where(np.isin(ids, broken), Verdict.glitch, Verdict.fragile).astype(np.int8)
        verdicts[[outcomes[token].passed for token in evidence]] = Verdict.normal
        leads = np.full((len(ids), 1 + len(self._confirmation)), np.nan, dtype=np.float16)
        for row, found in enumerate(evidence.values()):
            for column, outcome in enumerate(found):
                leads[row, column] = min(outcome.lead, 1000)
        return {
            "ids": ids,
            "verdicts": verdicts,
            "replies": pack([[outcome.reply for outcome in found] for found in evidence.values()]),
            "leads": leads,
            "probabilities": np.array([outcomes[t].probability for t in evidence], np.float32),
            "diagnoses": pack([[token, found.model_dump()] for token, found in diagnoses.items()]),
        }

    def _show(self, outcomes: dict[int, Outcome]) -> None:
        """A spread of the block's tokens, with some failures among them."""
        failed = [token for token, outcome in outcomes.items() if not outcome.passed]
        passed = [token for token, outcome in outcomes.items() if outcome.passed]
        picks = [t for ids in (failed, passed) for t in ids[:: -(-2 * len(ids) // RECENT) or 1]]
        recent = [Exchange(id=t, reply=outcomes[t].reply, passed=outcomes[t].passed) for t in picks]
        self._reporter.update(recent=tuple(sorted(recent, key=lambda exchange: exchange.id)))


def _has_passed(token: int, outcome: Outcome) -> bool:
    return outcome.passed
