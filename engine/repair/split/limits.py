"""The limits on the harm that `split` may do to ordinary text."""

from collections.abc import Callable

from glitchprober.engine.runs.fixes import Repair

# In nats. They are measured on few contexts, so they lie well inside what must hold on unseen
# text: 0.15 right after any one patched token, 0.05 on average, and 0.1% overall.
NEXT_TOKEN_LIMIT, AFTER_COMMON_LIMIT = 0.11, 0.04  # right after one token
COMMON = 2.5e-5  # a frequency
MEAN_NEXT_LIMIT = 0.035  # the mean of those, weighted by frequency
MEAN_NEXT_SLACK = 1e-6  # frequency times excess: a few rare tokens make no mean to speak of
TOKEN_COST_LIMIT = 4e-5  # one token's harm over the positions after it, times its frequency
TOTAL_COST_LIMIT = 5e-4  # the sum of those


def harm_reason(repair: Repair) -> str | None:
    limit = AFTER_COMMON_LIMIT if repair.share > COMMON else NEXT_TOKEN_LIMIT
    if not repair.next_nats <= limit:
        return f"harm: predictions right after it move by {repair.next_nats:.3f} nats"
    if not repair.cost <= TOKEN_COST_LIMIT:
        return f"harm: it is so common that it would add {repair.cost:.5f} nats a token to text"
    return None


def within_limits(repairs: list[Repair]) -> list[Repair]:
    """Drops the most harmful patches until the whole is in limits."""
    repairs = _within(repairs, lambda repair: max(repair.cost, 0), TOTAL_COST_LIMIT)
    return _within(
        repairs, lambda r: r.share * (max(r.next_nats, 0) - MEAN_NEXT_LIMIT), MEAN_NEXT_SLACK
    )


def _within(repairs: list[Repair], harm: Callable[[Repair], float], limit: float) -> list[Repair]:
    total, settled = 0.0, []
    for repair in sorted(repairs, key=harm):
        total += harm(repair)
        reason = f"harm: at {repair.next_nats:.3f} nats, it takes the whole fix over the limit"
        settled.append(repair.left_alone(reason) if total > limit else repair)
    return settled
