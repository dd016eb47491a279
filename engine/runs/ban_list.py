"""The ids that generation should never choose, for those who cannot change the weights."""

from collections.abc import Sized

import orjson

from glitchprober.engine.runs.results import Results
from glitchprober.engine.settings import TokenGroup

MOST_BIASED = 1024  # vLLM refuses a longer logit_bias
BIAS = -100  # the strongest that OpenAI's API allows


def banned_ids(results: Results, group: TokenGroup) -> list[int]:
    """Worst first: those that intrude, the other tokens of the group, then padding rows."""
    vocabulary, order = results.vocabulary, results.worst_first()
    chosen = order[results.require_group(group)[order]].tolist()
    chosen.sort(key=lambda token: results.cause(token) not in ("non-finite", "intrusive"))
    padding = sorted(token for token, why in vocabulary.reasons.items() if why == "padding")
    return [token for token in dict.fromkeys(chosen + padding) if token not in vocabulary.roles]


def ban_list(
    results: Results, format_: str, group: TokenGroup = "broken", limit: int | None = None
) -> tuple[bytes, int]:
    """As JSON, and how many ids had no room in it."""
    ids = banned_ids(results, group)
    if format_ == "suppress-tokens":
        kept: Sized = ids[:limit]
    else:
        kept = dict.fromkeys(map(str, ids[: limit or MOST_BIASED]), BIAS)
    return orjson.dumps(kept, option=orjson.OPT_APPEND_NEWLINE), len(ids) - len(kept)
