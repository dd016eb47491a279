"""The interface of a repair method."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from engine.repair.patch import Patch
from engine.repair.workshop import Workshop
from engine.runs.fixes import Fix, FixPlan, Repair
from engine.steps import Steps


class Method(ABC):
    def __init__(self, workshop: Workshop, fix: Fix, plan: FixPlan) -> None:
        self.workshop, self.fix, self.plan, self.settings = workshop, fix, plan, plan.settings
        self.model = workshop.model
        self.obstacles: dict[int, str] = {}  # why some tokens cannot be tried; `prepare` finds out
        self.calibration: list[int] = []  # tokens that were tuned on
        self.parameters: dict[str, float] = {}
        self.report: Callable[[float], None] = lambda _: None  # how far an attempt is, of 1

    def prepare(self, tokens: list[int]) -> Steps[None]:
        """Whatever all of `tokens` need before any is repaired."""
        yield

    @abstractmethod
    def repair(self, block: list[int]) -> Steps[list[Repair]]: ...

    def settle(self, repairs: list[Repair]) -> Steps[list[Repair]]:
        """Once all blocks are done: the outcome for every token."""
        yield
        untried = [Repair(token, reason) for token, reason in self.obstacles.items()]
        return sorted(repairs + untried, key=lambda repair: repair.id)

    @abstractmethod
    def patch(self, repairs: list[Repair]) -> Patch:
        """From repairs that were not left alone."""
