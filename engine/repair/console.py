"""Answers the fix-test console: the original and the fixed reply, side by side."""

from collections.abc import Iterator
from itertools import zip_longest

import torch

from engine.model.forward import require_finite
from engine.model.prompts import compile_probe
from engine.model.tokens import decode
from engine.probe import Probe, judge
from engine.repair.fixing import METHODS
from engine.repair.lookup import look_up
from engine.repair.method import Method
from engine.repair.patch import Patch, PatchedHead
from engine.repair.workshop import Workshop
from engine.residence import model_of
from engine.runs.fixes import Fix, Repair, finished_fixes, kept_text
from engine.runs.results import Results
from engine.settings import FixSettings, Settings
from engine.steps import Steps
from engine.trial import Question, Side
from engine.vocabulary import Verdict
from engine.worker import Job
from profiles.probe import ProbeSpec


def answer(
    results: Results, question: Question, spec: ProbeSpec | None, execution: Settings, job: Job
) -> Steps[None]:
    """`spec` is the probe to ask with, if it is not one of the run's own."""
    model = yield from model_of(results.run, execution, job)
    workshop = Workshop(model, results, kept_text(results.run), job)
    own = {probe.name: probe for probe in reversed(results.manifest.probes)}
    probe = (
        compile_probe(spec, model) if spec else own[question.probe or results.manifest.probe.name]
    )
    yield from _Console(workshop, question, probe).steps()


class _Console:
    def __init__(self, workshop: Workshop, question: Question, probe: Probe) -> None:
        self._workshop, self._question, self._probe = workshop, question, probe
        self._trial = look_up(question, workshop.results, workshop.encode)
        self._update(probe=probe.name)

    def steps(self) -> Steps[None]:
        results, ids = self._workshop.results, self._trial.ids
        method, repairs = self._stored()
        failed = results.failed
        missing = [token for token in dict.fromkeys(ids) if failed[token] and token not in repairs]
        untested = len(ids) == 1 and results.verdicts[ids[0]] == Verdict.unchecked
        sides = {"original": Patch(self._workshop.model, [])}
        if missing or untested:  # the original has no need to wait for the repair
            yield from self._stream(sides)
            sides = {}
            if untested and not self._trial.original.passed and ids[0] not in repairs:
                missing = ids
            repairs |= yield from self._repair_now(method, missing)
        kept = [repair for repair in repairs.values() if not repair.reason]
        patch = method.patch(kept) if kept else Patch(self._workshop.model, [])
        self._update(
            patched=[token for token in dict.fromkeys(ids) if token in patch.ids],
            left_alone={t: reason for t in ids if t in repairs and (reason := repairs[t].reason)},
        )
        yield from self._stream(sides | {"fixed": patch})

    def _stored(self) -> tuple[Method, dict[int, Repair]]:
        """The method's latest fix, and what other fixes and this console made of the tokens."""
        run, name = self._workshop.run, self._question.method
        fixes = [(fix, card.settings) for fix, card in finished_fixes(run) if card.method == name]
        fixes.append((self._spot, FixSettings(method=name, tokens="failed")))
        repairs: dict[int, Repair] = {}
        for token in self._trial.ids:
            repairs |= {r.id: r for r in self._spot.read_repairs(f"token-{token}") or []}
        for number, (fix, _) in reversed(list(enumerate(fixes))):
            settled = fix.read_repairs("settled") or []
            repairs |= {r.id: r for r in settled if number == 0 or r.id in self._trial.ids}
        return METHODS[name](self._workshop, *fixes[0]), repairs

    def _repair_now(self, method: Method, tokens: list[int]) -> Steps[dict[int, Repair]]:
        if not tokens:
            return {}
        job = self._workshop.job
        job.stage("repair")
        method.report = lambda share: job.stage("repair", round(100 * share), 100)
        yield from method.prepare(tokens)
        job.stage("repair")
        repairs = yield from method.settle((yield from method.repair(tokens)))
        for repair in repairs:  # only now, with the harm check behind it
            self._spot.write_repairs(f"token-{repair.id}", [repair])
        job.stage("repair", 100, 100)
        return {repair.id: repair for repair in repairs}

    def _stream(self, sides: dict[str, Patch]) -> Steps[None]:
        for states in zip_longest(*map(self._reply, sides.values())):
            self._update(**{name: side for name, side in zip(sides, states, strict=True) if side})
            yield

    def _reply(self, patch: Patch) -> Iterator[Side]:
        model, probe, trial = self._workshop.model, self._probe, self._trial
        rows = PatchedHead(patch, model.forward.head, probe.head_ids).start(1)
        step, reply, text = patch.spell([*trial.ids, *probe.tail_ids]), [], ""
        for _ in range(patch.reply_tokens(trial.ids, probe.max_new_tokens)):
            best, token = rows.advance(torch.tensor([step], device=model.device))[0].max(0)
            require_finite(best)
            if (step := [int(token)])[0] in probe.eos_ids:
                break
            reply += step
            [text] = decode(model.tokenizer, [reply])
            yield Side(reply=text)
        yield Side(reply=text, passed=judge(probe.match, trial.text, text, complete=True))

    def _update(self, **changes: object) -> None:
        self._trial = self._trial.model_copy(update=changes)
        self._workshop.job.update(trial=self._trial)

    @property
    def _spot(self) -> Fix:
        return Fix(self._workshop.run, f"{self._question.method}-console")
