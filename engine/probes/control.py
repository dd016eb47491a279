"""The control check: a probe that a model cannot do on common words says nothing about tokens."""

import re
from collections.abc import Callable

from glitchprober.engine.errors import InputError
from glitchprober.engine.jobs.progress import Reporter
from glitchprober.engine.probes.replies import Tester
from glitchprober.engine.records.vocabulary import Vocabulary
from glitchprober.engine.runs.manifest import Control
from glitchprober.engine.steps import Steps
from glitchprober.profiles.probe import (
    CONFIRMATION_PROBES,
    MAIN_PROBES,
    ProbeSpec,
    common_words,
    load_probe,
)

WORDS = 100
FEWEST_WORDS = 20
MAIN_PASS_RATE = 0.5
CONFIRMATION_PASS_RATE = 0.9
CONFIRMATIONS = 3
FIRST_EVERY = 4  # a probe that passes every fourth word, without a miss, is tried on no more


def control_words(vocabulary: Vocabulary) -> list[int]:
    """Common English words. A vocabulary with few of them adds its earliest words, which
    tokenizers order by frequency, and then its earliest tokens."""
    testable = {text: i for i, text in enumerate(vocabulary.texts) if i not in vocabulary.reasons}
    words = (testable.get(f" {word}", testable.get(word)) for word in common_words())
    ids = dict.fromkeys(token for token in words if token is not None)
    for pattern in (r" ?[^\W\d_]{2,}", r"(?s).+"):
        if len(ids) < FEWEST_WORDS:
            ids |= {i: None for text, i in testable.items() if re.fullmatch(pattern, text)}
    return list(ids)[:WORDS]


class ControlCheck:
    def __init__(
        self, vocabulary: Vocabulary, decoder: Callable[[ProbeSpec], Tester], reporter: Reporter
    ) -> None:
        self._words = control_words(vocabulary)
        self._decoder = decoder
        self._reporter = reporter
        self.controls: list[Control] = []
        if not self._words:
            raise InputError("This tokenizer has no token that can be tested.")

    def main_probe(self, spec: ProbeSpec, required: bool) -> Steps[Tester]:
        self._reporter.stage("control", 0, len(self._words) * (1 + CONFIRMATIONS))
        decoder = self._decoder(spec)
        control = yield from self._check(decoder, MAIN_PASS_RATE)
        if required and not control.fit:
            advice = yield from self._advice(spec)
            raise InputError(
                f"The control check failed: {control}, and needs {MAIN_PASS_RATE:.0%}, so its "
                f"failures would say nothing about tokens. {advice} --skip-control scans anyway."
            )
        return decoder

    def confirmation_probes(self, main: ProbeSpec) -> Steps[list[Tester]]:
        fit: list[Tester] = []
        for spec in map(load_probe, CONFIRMATION_PROBES):
            if len(fit) < CONFIRMATIONS and spec.template != main.template:
                decoder = yield from self._if_fit(spec, CONFIRMATION_PASS_RATE)
                fit += [decoder] if decoder else []
        checked = len(self._words) * len(self.controls)
        self._reporter.stage("control", checked, checked)
        return fit

    def _advice(self, unfit: ProbeSpec) -> Steps[str]:
        for name in (MAIN_PROBES[0], *CONFIRMATION_PROBES, *MAIN_PROBES[1:]):
            spec = load_probe(name)
            if spec != unfit and (yield from self._if_fit(spec, MAIN_PASS_RATE)):
                return f"Use --probe {name}: {self.controls[-1]}."
        return "No built-in probe fits this model."

    def _if_fit(self, spec: ProbeSpec, needed: float) -> Steps[Tester | None]:
        try:
            decoder = self._decoder(spec)
            return decoder if (yield from self._check(decoder, needed)).fit else None
        except InputError:
            return None  # the model cannot run this probe at all

    def _check(self, decoder: Tester, needed: float) -> Steps[Control]:
        first = self._words[::FIRST_EVERY]
        outcomes = yield from decoder.test(first)
        if len(first) < FEWEST_WORDS or not all(outcome.passed for outcome in outcomes.values()):
            outcomes |= yield from decoder.test([t for t in self._words if t not in outcomes])
        passed, tested = sum(outcome.passed for outcome in outcomes.values()), len(outcomes)
        fit = passed >= needed * tested
        self.controls.append(
            Control(probe=decoder.probe.name, passed=passed, tested=tested, fit=fit)
        )
        words, expected = len(self._words), max(len(self.controls) + 1, 1 + CONFIRMATIONS)
        self._reporter.stage("control", words * len(self.controls), words * expected)
        return self.controls[-1]
