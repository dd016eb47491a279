"""Counts a scan's tokens stage by stage, estimates the time left, and records what it cost."""

import time

from glitchprober.engine.jobs.progress import Reporter
from glitchprober.engine.runs.manifest import Block
from glitchprober.engine.runs.results import Cost, Results


class Pace:
    def __init__(self, results: Results, reporter: Reporter) -> None:
        self._results, self._reporter = results, reporter
        self._stages = results.stages
        for stage, (done, total) in self._stages.items():
            reporter.stage(stage, done, total)
        self._earlier, self._peak = results.read_cost(), 0
        self._began, self._left_at_start = time.monotonic(), self._left
        self._rate: float | None = None

    @property
    def _left(self) -> int:
        return sum(total - done for done, total in self._stages.values())

    def advance(self, block: Block, tokens: int, memory: int) -> None:
        """So many of the block's tokens have had their first pass."""
        self._peak = max(self._peak, memory)
        done, total = self._stages[block.stage]
        self._reporter.stage(block.stage, done + tokens, total and max(total, done + tokens))
        self._reporter.update(memory=memory)
        # Whole blocks include confirmation, so they give the better figure.
        rate = self._rate or tokens / max(time.monotonic() - self._began, 1e-6)
        if rate and block.stage not in ("suspects", "hunt"):
            self._reporter.update(rate=rate, seconds_left=(self._left - tokens) / rate)

    def finish(self, block: Block) -> None:
        """After a checkpoint. Other processes may have stored blocks too."""
        self._stages, now = self._results.stages, time.monotonic()
        if block.stage == "suspects":  # these nearly all fail, and take several times as long
            self._began, self._left_at_start = now, self._left
        else:
            self._rate = (self._left_at_start - self._left) / max(now - self._began, 1e-6)
        self._reporter.update(checkpoint_time=time.time())
        self.advance(block, 0, self._reporter.snapshot.memory)
        self.record_cost()

    def record_cost(self) -> None:
        seconds = time.monotonic() - self._reporter.started - self._reporter.snapshot.load_seconds
        cost = Cost(
            seconds=self._earlier.seconds + seconds,
            peak_memory=max(self._earlier.peak_memory, self._peak),
        )
        self._results.run.write_record("cost", cost, durable=False)
