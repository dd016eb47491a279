"""Counts a scan's tokens stage by stage, and estimates the time left."""

import time
from collections import Counter

from engine.progress import Reporter
from engine.runs.manifest import Block, BlockStage


class Pace:
    def __init__(self, blocks: list[Block], done: set[int], reporter: Reporter) -> None:
        self._reporter = reporter
        self._total: Counter[BlockStage] = Counter()
        self._done: Counter[BlockStage] = Counter()
        for index, block in enumerate(blocks):
            self._total[block.stage] += len(block.ids)
            self._done[block.stage] += len(block.ids) if index in done else 0
        for stage, total in self._total.items():
            reporter.stage(stage, self._done[stage], total)
        self._tokens, self._seconds = 0, 0.0  # of the blocks finished since this job began
        self._began = time.monotonic()

    def advance(self, block: Block, tokens: int) -> None:
        """So many of the block's tokens have had their first pass."""
        self._reporter.stage(
            block.stage, self._done[block.stage] + tokens, self._total[block.stage]
        )
        if block.stage == "suspects" or not (tokens or self._tokens):
            return
        if self._tokens:  # whole blocks include confirmation, so they give the better figure
            rate = self._tokens / self._seconds
        else:
            rate = tokens / max(time.monotonic() - self._began, 1e-6)
        left = self._total.total() - self._done.total() - tokens
        self._reporter.update(rate=rate, seconds_left=left / rate)

    def finish(self, block: Block) -> None:
        began, self._began = self._began, time.monotonic()
        self._done[block.stage] += len(block.ids)
        if block.stage != "suspects":  # these nearly all fail, and take several times as long
            self._tokens += len(block.ids)
            self._seconds += max(self._began - began, 1e-6)
        self._reporter.update(checkpoint_time=time.time())
        self.advance(block, 0)
