"""What the embedding repair trains on, kept apart from the probes that score it."""

from itertools import cycle, islice

from pydantic import BaseModel

from profiles.probe import SLOT, ProbeSpec
from profiles.reading import FOLDER, read_record

EXAMPLES = (4, 6, 5, 9)  # in turn, so that a patch does not learn a position


class Lessons(BaseModel, frozen=True, extra="forbid"):
    name: str
    examples: list[str]
    patterns: list[str]
    checks: list[str]
    requests: list[tuple[str, str]]
    openings: list[str]

    def training_prompts(self) -> list[ProbeSpec]:
        """Few-shot patterns, with the requests spread evenly among them."""
        prompts = self._few_shot(self.patterns)
        gap = len(prompts) // len(self.requests) + 1
        for number, (request, prefill) in enumerate(self.requests):
            spec = ProbeSpec(
                name="request", template=request.format(SLOT), chat=True, prefill=prefill
            )
            prompts.insert(number * gap, spec)
        return prompts

    def check_prompts(self) -> list[ProbeSpec]:
        return self._few_shot(self.checks)

    def _few_shot(self, patterns: list[str]) -> list[ProbeSpec]:
        examples, specs = cycle(self.examples), []
        for pattern, count in zip(patterns, cycle(EXAMPLES)):
            shown = "".join(pattern.format(text, text) for text in islice(examples, count))
            template = shown + pattern.rpartition("{}")[0].format(SLOT)
            specs.append(ProbeSpec(name="pattern", template=template, match="starts"))
        return specs


def load_lessons() -> Lessons:
    return read_record(Lessons, FOLDER / "repair" / "lessons.toml")
