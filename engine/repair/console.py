"""Answers the fix-test console: the original and the fixed reply, side by side."""

from collections.abc import Iterator

import torch

from engine.model.forward import require_finite
from engine.model.prompts import compile_probe, encode_tail
from engine.model.tokens import decode
from engine.probe import Probe, judge
from engine.repair.fixing import METHODS
from engine.repair.lookup import look_up
from engine.repair.method import Method
from engine.repair.patch import Patch, PatchedHead
from engine.repair.workshop import Workshop
from engine.residence import model_of
from engine.runs.fixes import METHOD_VERSION, Fix, FixPlan, Repair, finished_fixes, kept_text
from engine.runs.results import Results
from engine.settings import FixSettings, Settings
from engine.steps import Steps
from engine.trial import Question, Sentence, Side
from engine.vocabulary import Verdict
from engine.worker import Job
from profiles.probe import ProbeSpec

SENTENCES = (("Yesterday I read about", " and it was"), ("The best thing about", " is that"))
SENTENCE_TOKENS = 12  # by which each goes on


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
        self._model = workshop.model
        self._trial = look_up(question, workshop.results, workshop.encode)
        self._sentences = self._sentence_ids()
        texts = decode(self._model.tokenizer, self._sentences)
        self._update(probe=probe.name, sentences=[Sentence(text=text) for text in texts])

    def steps(self) -> Steps[None]:
        results, ids = self._workshop.results, list(dict.fromkeys(self._trial.ids))
        method, repairs = self._stored()
        unpatched = Patch(self._model, [])
        yield from self._ask("original", unpatched)

        needs_repair = results.failed | results.broken
        missing = [token for token in ids if needs_repair[token]]
        is_unscanned = len(ids) == 1 and results.verdicts[ids[0]] == Verdict.unchecked
        if is_unscanned and not self._trial.original.passed:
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
        run, name = self._workshop.run, self._question.method
        fixes = [(fix, card.settings) for fix, card in finished_fixes(run) if card.method == name]
        fixes.append((self._spot, FixSettings(method=name, tokens="failed")))
        repairs: dict[int, Repair] = {}
        for token in self._trial.ids:
            repairs |= {r.id: r for r in self._spot.read_repairs(f"token-{token}") or []}
        for number, (fix, _) in reversed(list(enumerate(fixes))):
            settled = fix.read_repairs("settled") or []
            repairs |= {r.id: r for r in settled if number == 0 or r.id in self._trial.ids}
        latest, settings = fixes[0]
        plan = FixPlan(settings=settings, tokens=[], keep=kept_text(run))
        return METHODS[name](self._workshop, latest, plan), repairs

    def _repair_now(self, method: Method, tokens: list[int]) -> Steps[dict[int, Repair]]:
        if not tokens:
            return {}
        job = self._workshop.job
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
        probe, trial, reply = self._probe, self._trial, ""
        length = patch.reply_tokens(trial.ids, probe.max_new_tokens)
        for reply in self._generate(patch, probe.head_ids, trial.ids + probe.tail_ids, length):
            self._update(**{side: Side(reply=reply)})
            yield
        passed = judge(probe.match, trial.text, reply, complete=True)
        self._update(**{side: Side(reply=reply, passed=passed)})

    def _sentence_ids(self) -> list[list[int]]:
        """A token is put into sentences. A longer text is one itself."""
        trial = self._trial
        if len(trial.ids) > 1:
            return [trial.ids]
        sentences = []
        for before, after in SENTENCES:
            if not trial.text.startswith(" "):
                before, after = f'{before} "', f'"{after}'
            tail = encode_tail(self._model.tokenizer, after)
            sentences.append(self._workshop.encode(before) + trial.ids + tail)
        return sentences

    def _continue_sentences(self, side: str, patch: Patch) -> Steps[None]:
        for number, ids in enumerate(self._sentences):
            for reply in self._generate(patch, self._workshop.text_start, ids, SENTENCE_TOKENS):
                sentences = list(self._trial.sentences)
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
        self._trial = self._trial.model_copy(update=changes)
        self._workshop.job.update(trial=self._trial)

    @property
    def _spot(self) -> Fix:
        return Fix(self._workshop.run, f"{self._question.method}-console-{METHOD_VERSION}")
