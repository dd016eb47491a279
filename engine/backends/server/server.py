"""Spreads many prompts over concurrent requests."""

from collections.abc import Callable
from functools import partial

import numpy as np

from glitchprober.engine.backends.server.apis import Api, Completion, Ids, Top
from glitchprober.engine.backends.server.client import MOST_AT_ONCE, Client
from glitchprober.engine.steps import Steps

MOST_TOP = 20  # log-probabilities that vLLM gives by default


class Server:
    def __init__(self, client: Client, api: Api, batch_size: int | None) -> None:
        self._client, self._api, self._batch_size = client, api, batch_size

    def complete(
        self,
        prompts: list[Ids],
        length: int,
        suppressed_ids: Ids,
        top: int = 2,
        on_done: Callable[[slice], object] = lambda _: None,
    ) -> Steps[list[Completion]]:
        """`on_done` hears of each batch of the prompts."""
        size, in_flight = self._api.spread(len(prompts))
        size, top = self._batch_size or size, MOST_TOP if suppressed_ids else top
        batches = [slice(start, start + size) for start in range(0, len(prompts), size)]
        complete = partial(self._api.complete, length=length, top=top, banned=suppressed_ids)
        calls: list[Callable[[], list[Completion]]]
        calls = [partial(complete, prompts[batch]) for batch in batches]
        at_once = int(np.clip(in_flight // size, 1, MOST_AT_ONCE))
        found = yield from self._client.gather(calls, at_once, lambda n: on_done(batches[n]))
        return [
            Completion(one.ids, [without(top, suppressed_ids) for top in one.tops], one.has_stopped)
            for batch in found
            for one in batch
        ]

    def logprobs(self, prompts: list[Ids], tokens: Ids, suppressed_ids: Ids) -> Steps[list[float]]:
        """Of each token after its prompt."""
        top = MOST_TOP if suppressed_ids else 1
        calls: list[Callable[[], tuple[float, Top]]]
        calls = [
            partial(self._api.logprob, *pair, top) for pair in zip(prompts, tokens, strict=True)
        ]
        _, in_flight = self._api.spread(len(prompts))
        found = yield from self._client.gather(calls, min(in_flight, MOST_AT_ONCE))
        return [min(logprob - _log_rest(rivals, suppressed_ids), 0) for logprob, rivals in found]


def without(top: Top, suppressed_ids: Ids) -> Top:
    """As if those tokens did not exist."""
    rest = _log_rest(top, suppressed_ids)
    return {token: logprob - rest for token, logprob in top.items() if token not in suppressed_ids}


def _log_rest(top: Top, suppressed_ids: Ids) -> float:
    """The probability that they leave, by the other tokens among the likeliest."""
    others = [logprob for token, logprob in top.items() if token not in suppressed_ids]
    return float(np.logaddexp.reduce(others)) if 0 < len(others) < len(top) else 0.0
