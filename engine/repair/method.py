"""The interface of a repair method."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from glitchprober.engine.repair.patch import Patch
from glitchprober.engine.repair.setup import RepairSetup
from glitchprober.engine.runs.fixes import Fix, FixPlan, Repair
from glitchprober.engine.steps import Steps


class Method(ABC):
    def __init__(self, setup: RepairSetup, fix: Fix, plan: FixPlan) -> None:
        self.setup, self.fix, self.plan, self.settings = setup, fix, plan, plan.settings
        self.model = setup.model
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
