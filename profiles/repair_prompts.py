"""What the embedding repair trains on, kept apart from the probes that score it."""

from itertools import chain, cycle, islice

from pydantic import BaseModel

from glitchprober.profiles.probe import SLOT, ProbeSpec
from glitchprober.profiles.reading import FOLDER, read_record

EXAMPLES = (4, 6, 5, 9)  # in turn, so that a patch does not learn a position


class RepairPrompts(BaseModel, frozen=True, extra="forbid"):
    name: str
    examples: list[str]
    patterns: list[str]
    checks: list[str]
    requests: list[tuple[str, str]]
    request_checks: list[tuple[str, str]]
    openings: list[str]

    def to_train(self, with_requests: bool) -> list[ProbeSpec]:
        patterns = self._few_shot(self.patterns)
        if not with_requests:
            return patterns
        return list(chain(*zip(self.request_prompts(), patterns, strict=False)))

    def request_prompts(self) -> list[ProbeSpec]:
        return _requests(self.requests)

    def to_check(self, with_requests: bool) -> list[ProbeSpec]:
        return _requests(self.request_checks) if with_requests else self._few_shot(self.checks)

    def _few_shot(self, patterns: list[str]) -> list[ProbeSpec]:
        # Among whole words alone, a model would rather complete a fragment than copy it.
        mixed, words = cycle(self.examples), cycle(e for e in self.examples if e[0] == " ")
        specs = []
        for pattern, count, examples in zip(
            patterns, cycle(EXAMPLES), cycle((mixed, mixed, words))
        ):
            shown = "".join(pattern.format(text, text) for text in islice(examples, count))
            template = shown + pattern.rpartition("{}")[0].format(SLOT)
            specs.append(ProbeSpec(name="pattern", template=template, match="starts"))
        return specs


def _requests(wordings: list[tuple[str, str]]) -> list[ProbeSpec]:
    return [
        ProbeSpec(name="request", template=text.format(SLOT), chat=True, prefill=prefill)
        for text, prefill in wordings
    ]


def load_repair_prompts() -> RepairPrompts:
    return read_record(RepairPrompts, FOLDER / "repair" / "prompts.toml")
