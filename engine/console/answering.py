"""Answers the fix-test console: the original and the fixed reply, side by side."""

from collections.abc import Callable, Iterator
from itertools import chain, zip_longest

from glitchprober.engine.console.generating import generate
from glitchprober.engine.console.lookup import look_up
from glitchprober.engine.errors import InputError
from glitchprober.engine.jobs.job import Job
from glitchprober.engine.model.markers import try_render_chat
from glitchprober.engine.model.tokens import decode
from glitchprober.engine.probes.prompts import chat_prompt, compile_probe, encode_head, encode_tail
from glitchprober.engine.records.console import Answer, Confirmation, Question, Sentence, Side
from glitchprober.engine.records.probe import Probe, judge
from glitchprober.engine.records.vocabulary import Verdict
from glitchprober.engine.repair.fixing import METHODS
from glitchprober.engine.repair.method import Method
from glitchprober.engine.repair.patch import Patch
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
REPLY_TOKENS = {"continued": 32, "answered": 64}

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
        self._others: list[Probe] = []
        self._sentences: list[list[int]] = []
        if self._answer.mode == "probed":
            self._sentences = self._sentence_ids()
            self._others = setup.manifest.confirmation if probe is setup.manifest.probe else []
            texts = decode(self._model.tokenizer, self._sentences)
            self._update(
                probe=probe.name,
                confirmation=[Confirmation(name=other.name) for other in self._others],
                sentences=[Sentence(text=text) for text in texts],
            )
        else:
            is_chat = try_render_chat(self._model.tokenizer, {"user": self._answer.text})
            self._update(mode="answered" if is_chat else "continued")

    def steps(self) -> Steps[None]:
        """The two sides are written in step, unless the fixed one has to wait for a repair."""
        method, repairs = self._stored()
        original = self._write("original", Patch(self._model, []))
        ids, results = self._answer.ids, self._setup.results
        is_unscanned = len(ids) == 1 and results.verdicts[ids[0]] == Verdict.unchecked
        if is_unscanned or set(self._to_repair()).difference(repairs):
            yield from original
            missing = (
                ids if is_unscanned and not self._answer.original.passed else self._to_repair()
            )
            repairs |= yield from self._repair_now(method, [t for t in missing if t not in repairs])

        kept = [repair for repair in repairs.values() if not repair.reason]
        patch = method.patch(kept) if kept else Patch(self._model, [])
        own = [repairs[token] for token in dict.fromkeys(ids) if token in repairs]
        self._update(
            patched=[repair.id for repair in own if repair.id in patch.ids],
            outdated=[repair.id for repair in own if repair.row is not None and not repair.score],
            left_alone={repair.id: repair.reason for repair in own if repair.reason},
        )
        if kept:
            for _ in zip_longest(original, self._write("fixed", patch)):
                yield
            return
        for _ in chain(original, [None]):
            self._copy_original()
            yield

    def _copy_original(self) -> None:
        """With nothing patched, the fixed model is the original one."""
        answer = self._answer
        self._update(
            fixed=answer.original,
            confirmation=[c.model_copy(update={"fixed": c.original}) for c in answer.confirmation],
            sentences=[s.model_copy(update={"fixed": s.original}) for s in answer.sentences],
        )

    def _to_repair(self) -> list[int]:
        """A fragile token works in a sentence."""
        results = self._setup.results
        wanted = results.broken
        if self._answer.mode == "probed":
            wanted = wanted | results.failed
        if self._question.method != "embedding":
            wanted = wanted & results.tested
        return [token for token in dict.fromkeys(self._answer.ids) if wanted[token]]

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

    def _write(self, side: str, patch: Patch) -> Steps[None]:
        if self._answer.mode != "probed":
            yield from self._reply_to_sentence(side, patch)
            return
        reply = ""
        for said in self._ask(self._probe, patch):
            reply = said.reply
            self._update(**{side: Side(reply=reply)})
            yield
        passed = judge(self._probe.match, self._answer.text, reply, complete=True)
        self._update(**{side: Side(reply=reply, passed=passed)})
        yield from self._confirm(side, patch)
        yield from self._continue_sentences(side, patch)

    def _ask(self, probe: Probe, patch: Patch) -> Iterator[Side]:
        ids = self._answer.ids
        length = patch.reply_tokens(ids, probe.max_new_tokens)
        return generate(patch, probe.head_ids, ids + probe.tail_ids, length, probe.eos_ids)

    def _confirm(self, side: str, patch: Patch) -> Steps[None]:
        for number, probe in enumerate(self._others):
            passed = None
            for said in self._ask(probe, patch):
                passed = judge(probe.match, self._answer.text, said.reply, complete=said.is_cut)
                yield
                if passed is not None:
                    break
            probes = list(self._answer.confirmation)
            probes[number] = probes[number].model_copy(update={side: bool(passed)})
            self._update(confirmation=probes)

    def _reply_to_sentence(self, side: str, patch: Patch) -> Steps[None]:
        """It stops where `generate` would, so that a wrong stop id shows."""
        model, mode = self._model, self._answer.mode
        ids = self._setup.text_start + self._answer.ids
        if mode == "answered":
            ids = encode_head(model, chat_prompt(model.tokenizer, self._answer.text))
        if max(ids) >= model.rows:
            raise InputError(f"The chat template writes id {max(ids)}, which has no embedding row.")
        length = REPLY_TOKENS[mode]
        model.forward.check(ids[:1], min(len(ids) + length, model.context_length))
        for said in generate(patch, ids[:1], ids[1:], length, model.markers.stop_ids):
            self._update(**{side: said})
            yield

    def _sentence_ids(self) -> list[list[int]]:
        answer, sentences = self._answer, []
        for before, after in SENTENCES:
            if not answer.text.startswith(" "):
                before, after = f'{before} "', f'"{after}'
            tail = encode_tail(self._model.tokenizer, after)
            sentences.append(self._setup.encode(before) + answer.ids + tail)
        return sentences

    def _continue_sentences(self, side: str, patch: Patch) -> Steps[None]:
        head_ids, stop_ids = self._setup.text_start, self._probe.eos_ids
        for number, ids in enumerate(self._sentences):
            for said in generate(patch, head_ids, ids, SENTENCE_TOKENS, stop_ids):
                sentences = list(self._answer.sentences)
                sentences[number] = sentences[number].model_copy(update={side: said.reply})
                self._update(sentences=sentences)
                yield

    def _update(self, **changes: object) -> None:
        self._answer = self._answer.model_copy(update=changes)
        self._show(self._answer)

    @property
    def _spot(self) -> Fix:
        return Fix(self._setup.run, f"{self._question.method}-console-{METHOD_VERSION}")
