"""What the embedding repair tries on one token, in what order, and when it stops."""

from collections.abc import Generator
from dataclasses import dataclass, replace
from operator import attrgetter

from engine.repair.training import Recipe
from engine.runs.fixes import Repair
from engine.vocabulary import Floats

# For a trained row.
HELD = Recipe(steps=36, least_steps=24, streak=8, rate=0.2, memory=0.995, sure=0.3, is_held=True)
# After a scan whose probe is a request. Without examples, repeating takes longer to learn.
HELD_FOR_REQUESTS = replace(HELD, steps=40, requests=0.7)
# For an untrained row, which has no behaviour to keep. Only long spellings take all the steps.
FREE = Recipe(steps=360, least_steps=20, streak=12, rate=0.5, memory=0.9, sure=0.4, closing=0.2)
# An untrained token that has no spelling is emitted only from a row many times the usual norm.
BOLD = Recipe(steps=200, least_steps=60, streak=20, rate=5, memory=0.9, sure=0.4)

BARELY_TRAINED = 0.1  # an indicator under which a token is unlikely to be emitted at all
CHECKS_TO_GO_ON = 0.3  # a patch that passes so many, but not all, is trained once more
LEAST_FREEDOM, MOST_FREEDOM = 0.7, 2.0
LONGEST_SPELLING = 8


@dataclass(frozen=True)
class Attempt:
    recipe: Recipe
    answer: list[int]
    start: Floats | None = None  # a row to go on from
    freedom: float = 1.0


@dataclass(frozen=True)
class Result:
    repair: Repair
    row: Floats | None  # also of a harmless patch that did not help enough
    passed: tuple[float, ...]  # shares of each kind of check, the scan's own kind first
    room: float = 1.0  # the limit on sway, over that of the row as it was learned

    @property
    def merit(self) -> tuple[object, ...]:
        return not self.repair.reason, *self.passed


def untrained_attempts(token: int, spelling: list[int] | None, indicator: float) -> list[Attempt]:
    spelled = [Attempt(FREE, spelling)] if spelling and len(spelling) <= LONGEST_SPELLING else []
    itself = [] if indicator < BARELY_TRAINED else [Attempt(FREE, [token])]
    return [*itself, *spelled, Attempt(BOLD, [token])]


def held_attempt(token: int, for_requests: bool) -> Attempt:
    return Attempt(HELD_FOR_REQUESTS if for_requests else HELD, [token])


def treat(attempts: list[Attempt]) -> Generator[Attempt, Result, Repair]:
    """Each in turn, until a patch helps and does no harm. A harmless one that goes part of the way
    is trained once more, with the freedom that the limit on harm leaves it."""
    reasons = []
    for attempt in attempts:
        result = yield attempt
        if max(result.passed) >= CHECKS_TO_GO_ON and result.passed[0] < 1:
            freedom = min(max(result.room, LEAST_FREEDOM), MOST_FREEDOM)
            again = yield replace(attempt, start=result.row, freedom=freedom)
            result = max(again, result, key=attrgetter("merit"))
        if not result.repair.reason:
            return result.repair
        reasons.append(result.repair.reason)
    return result.repair.left_alone("; then ".join(reasons))
