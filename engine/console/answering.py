"""Answers the fix-test console: the original and the fixed reply, side by side."""

from collections.abc import Callable, Iterator

import torch

from glitchprober.engine.console.lookup import look_up
from glitchprober.engine.jobs.job import Job
from glitchprober.engine.model.forward import require_finite
from glitchprober.engine.model.tokens import decode
from glitchprober.engine.probes.prompts import compile_probe, encode_tail
from glitchprober.engine.records.console import Answer, Question, Sentence, Side
from glitchprober.engine.records.probe import Probe, judge
from glitchprober.engine.records.vocabulary import Verdict
from glitchprober.engine.repair.fixing import METHODS
from glitchprober.engine.repair.method import Method
from glitchprober.engine.repair.patch import Patch, PatchedHead
from glitchprober.engine.repair.setup import RepairSetup
from glitchprober.engine.runs.fixes import (
    METHOD_VERSION,
    Fix,
    FixPlan,
    Repair,
    finished_fixes,
    kept_text,
)
from glitchprober.engine.runs.results import Results
from glitchprober.engine.settings import FixSettings, Settings
from glitchprober.engine.steps import Steps
from glitchprober.profiles.probe import ProbeSpec

SENTENCES = (("Yesterday I read about", " and it was"), ("The best thing about", " is that"))
SENTENCE_TOKENS = 12  # by which each goes on

Show = Callable[[Answer], None]


def answer(
    results: Results,
    question: Question,
    spec: ProbeSpec | None,
    execution: Settings,
    show: Show,
    job: Job,
) -> Steps[None]:
    """`spec` is the probe to ask with, if it is not one of the run's own."""
    model = yield from job.models.load_for_run(results.run, execution, job)
    setup = RepairSetup(model, results, kept_text(results.run), job)
    own = {probe.name: probe for probe in reversed(results.manifest.probes)}
    probe = (
        compile_probe(spec, model) if spec else own[question.probe or results.manifest.probe.name]
    )
    yield from _Console(setup, question, probe, show).steps()


class _Console:
    def __init__(self, setup: RepairSetup, question: Question, probe: Probe, show: Show) -> None:
        self._setup, self._question, self._probe = setup, question, probe
        self._model, self._show = setup.model, show
        self._answer = look_up(question, setup.results, setup.encode)
        self._sentences = self._sentence_ids()
        texts = decode(self._model.tokenizer, self._sentences)
        self._update(probe=probe.name, sentences=[Sentence(text=text) for text in texts])

    def steps(self) -> Steps[None]:
        results, ids = self._setup.results, list(dict.fromkeys(self._answer.ids))
        method, repairs = self._stored()
        unpatched = Patch(self._model, [])
        yield from self._ask("original", unpatched)

        needs_repair = results.failed | results.broken
        missing = [token for token in ids if needs_repair[token]]
        is_unscanned = len(ids) == 1 and results.verdicts[ids[0]] == Verdict.unchecked
        if is_unscanned and not self._answer.original.passed:
            missing = ids
        if self._question.method != "embedding":
            missing = [token for token in missing if results.verdicts[token] != Verdict.untestable]
        repairs |= yield from self._repair_now(method, [t for t in missing if t not in repairs])

        kept = [repair for repair in repairs.values() if not repair.reason]
        patch = method.patch(kept) if kept else unpatched
        own = [repairs[token] for token in ids if token in repairs]
        self._update(
            patched=[token for token in ids if token in patch.ids],
            outdated=[repair.id for repair in own if repair.row is not None and not repair.score],
            left_alone={repair.id: repair.reason for repair in own if repair.reason},
        )
        yield from self._ask("fixed", patch)
        yield from self._continue_sentences("original", unpatched)
        yield from self._continue_sentences("fixed", patch)

    def _stored(self) -> tuple[Method, dict[int, Repair]]:
        """The method's latest fix, and what other fixes and this console made of the tokens."""
        run, name = self._setup.run, self._question.method
        fixes = [(fix, card.settings) for fix, card in finished_fixes(run) if card.method == name]
        fixes.append((self._spot, FixSettings(method=name, tokens="failed")))
        repairs: dict[int, Repair] = {}
        for token in self._answer.ids:
            repairs |= {r.id: r for r in self._spot.read_repairs(f"token-{token}") or []}
        for number, (fix, _) in reversed(list(enumerate(fixes))):
            settled = fix.read_repairs("settled") or []
            repairs |= {r.id: r for r in settled if number == 0 or r.id in self._answer.ids}
        latest, settings = fixes[0]
        plan = FixPlan(settings=settings, tokens=[], keep=kept_text(run))
        return METHODS[name](self._setup, latest, plan), repairs

    def _repair_now(self, method: Method, tokens: list[int]) -> Steps[dict[int, Repair]]:
        if not tokens:
            return {}
        job = self._setup.job
        job.stage("repair")
        method.report = lambda share: job.stage("repair", round(100 * share), 100)
        yield from method.prepare(tokens)
        job.stage("repair")
        repairs: list[Repair] = []
        if possible := [token for token in tokens if token not in method.obstacles]:
            repairs = yield from method.repair(possible)
        repairs = yield from method.settle(repairs)
        for repair in repairs:
            self._spot.write_repairs(f"token-{repair.id}", [repair])
        job.stage("repair", 100, 100)
        return {repair.id: repair for repair in repairs}

    def _ask(self, side: str, patch: Patch) -> Steps[None]:
        probe, answer, reply = self._probe, self._answer, ""
        length = patch.reply_tokens(answer.ids, probe.max_new_tokens)
        for reply in self._generate(patch, probe.head_ids, answer.ids + probe.tail_ids, length):
            self._update(**{side: Side(reply=reply)})
            yield
        passed = judge(probe.match, answer.text, reply, complete=True)
        self._update(**{side: Side(reply=reply, passed=passed)})

    def _sentence_ids(self) -> list[list[int]]:
        """A token is put into sentences. A longer text is one itself."""
        answer = self._answer
        if len(answer.ids) > 1:
            return [answer.ids]
        sentences = []
        for before, after in SENTENCES:
            if not answer.text.startswith(" "):
                before, after = f'{before} "', f'"{after}'
            tail = encode_tail(self._model.tokenizer, after)
            sentences.append(self._setup.encode(before) + answer.ids + tail)
        return sentences

    def _continue_sentences(self, side: str, patch: Patch) -> Steps[None]:
        for number, ids in enumerate(self._sentences):
            for reply in self._generate(patch, self._setup.text_start, ids, SENTENCE_TOKENS):
                sentences = list(self._answer.sentences)
                sentences[number] = sentences[number].model_copy(update={side: reply})
                self._update(sentences=sentences)
                yield

    def _generate(
        self, patch: Patch, head_ids: list[int], ids: list[int], length: int
    ) -> Iterator[str]:
        """The greedy reply so far, after each of its tokens."""
        model = self._model
        rows = PatchedHead(patch, model.forward.head, head_ids).start(1)
        step, reply = patch.spell(ids), []
        for _ in range(length):
            best, token = rows.advance(torch.tensor([step], device=model.device))[0].max(0)
            require_finite(best)
            step = [int(token)]
            if step[0] in self._probe.eos_ids:
                return
            reply += step
            yield decode(model.tokenizer, [reply])[0]

    def _update(self, **changes: object) -> None:
        self._answer = self._answer.model_copy(update=changes)
        self._show(self._answer)

    @property
    def _spot(self) -> Fix:
        return Fix(self._setup.run, f"{self._question.method}-console-{METHOD_VERSION}")
