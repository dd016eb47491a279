"""The embedding repair: a new input row for each token. Text without them is untouched."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from engine.detect.prompts import compile_probe, encode_tail
from engine.probe import Probe
from engine.repair.contexts import AFTER, Anchors, Contexts
from engine.repair.embedding_patch import EmbeddingPatch, embedding_scale
from engine.repair.method import CHECK_CONTEXTS, TOKEN_COST_LIMIT, Method, harm_reason
from engine.repair.patch import Patch
from engine.repair.spelling import Speller
from engine.repair.training import Answers, Hold, Lesson, Recipe, Training
from engine.runs.fixes import Repair
from engine.steps import Steps
from engine.vocabulary import Floats
from profiles.lessons import load_lessons

MOSTLY_PATTERNS = (0.8, 0.2)  # a request has three times as many positions
# Small steps, held to the token's behaviour in its contexts.
HELD = Recipe(steps=56, least_steps=20, streak=8, rate=0.04, memory=0.995, sure=0.3)
# For an untrained row, which has no behaviour to keep. Only long spellings take all the steps.
FREE = Recipe(
    steps=360,
    least_steps=20,
    streak=12,
    rate=0.5,
    memory=0.9,
    sure=0.4,
    closing=0.2,
    shares=MOSTLY_PATTERNS,
)
# An untrained token that has no spelling is emitted only from a row many times the usual norm.
BOLD = Recipe(
    steps=200, least_steps=60, streak=20, rate=5, memory=0.9, sure=0.4, shares=MOSTLY_PATTERNS
)

HOLD_CONTEXTS = 3 * CHECK_CONTEXTS
AIM = 0.065  # KL right after a rare token, in nats, that training steers for
RARE = 5e-6  # a frequency
RETREATS = (1, 0.7, 0.45)  # shares of the learned change to try, until one does no harm
BARELY_TRAINED = 0.1  # an indicator under which a token is unlikely to be emitted at all
LONGEST_SPELLING, LONGEST_BARE = 8, 3
CHECKS_TO_PASS = 0.8
CHECKS_TO_GO_ON = 0.3  # a patch that passes so many is trained once more


@dataclass(frozen=True)
class Attempt:
    recipe: Recipe
    answer: list[int]
    start: Floats | None = None  # a row to go on from


class EmbeddingMethod(Method):
    def prepare(self, tokens: list[int]) -> Steps[None]:
        self._library = yield from self.workshop.library(tokens)
        if (courses := self.workshop.resident.courses) is None:
            courses = []
            for course in load_lessons().courses():
                courses.append([])
                for spec, ending in course:
                    probe = compile_probe(spec, self.model)
                    head = self.model.forward.head(probe.head_ids)
                    closing = encode_tail(self.model.tokenizer, ending)[0]
                    courses[-1].append(Lesson(head, probe.tail_ids, closing))
                    yield
            self.workshop.resident.courses = courses
        typical = self._rows(self.workshop.common_words).norm(dim=1).median()
        self._training = Training(self.model, courses, float(typical), self.report)

    def patch(self, repairs: list[Repair]) -> Patch:
        return EmbeddingPatch(self.model, repairs)

    def repair(self, block: list[int]) -> Steps[list[Repair]]:
        """Makes each token's attempts in turn, until a patch helps and does no harm."""
        untrained = self.workshop.vocabulary.looks_untrained
        contexts = {
            token: self._library.contexts(
                token, HOLD_CONTEXTS + CHECK_CONTEXTS, not untrained[token]
            )
            for token in block
        }
        promising: dict[int, Repair] = {}  # harmless, and of some help
        attempts = {token: self._attempts(token, contexts[token], promising) for token in block}
        repairs: dict[int, Repair] = {}
        while turn := {t: attempt for t in attempts if (attempt := next(attempts[t], None))}:
            for recipe in (FREE, BOLD, HELD):
                if batch := {t: attempt for t, attempt in turn.items() if attempt.recipe is recipe}:
                    rows = yield from self._learn(batch, recipe, contexts)
                    answers = {token: attempt.answer for token, attempt in batch.items()}
                    tried = yield from self._check_harm(answers, rows, contexts, recipe is HELD)
                    passed = yield from self._check_help(tried)
                    for repair in tried:
                        share = passed.get(repair.id, 0)
                        if share >= CHECKS_TO_GO_ON:
                            promising[repair.id] = repair
                        if not repair.reason and share < CHECKS_TO_PASS:
                            reason = f"no harmless patch helps: it passed {share:.0%} of the checks"
                            repair = repair.left_alone(reason)
                        repairs[repair.id] = _with_history(repair, repairs.get(repair.id))
            attempts = {token: attempts[token] for token in turn if repairs[token].reason}
        return [repairs[token] for token in block]

    def _attempts(
        self, token: int, contexts: Contexts, promising: dict[int, Repair]
    ) -> Iterator[Attempt]:
        vocabulary, attempts = self.workshop.vocabulary, []
        if vocabulary.looks_untrained[token]:
            spelling = self._speller.spell(token)
            spelled = (
                [Attempt(FREE, spelling)] if spelling and len(spelling) <= LONGEST_SPELLING else []
            )
            if vocabulary.indicator[token] < BARELY_TRAINED:
                attempts = [*spelled, Attempt(BOLD, [token])]
            else:
                attempts = [Attempt(FREE, [token]), *spelled, Attempt(BOLD, [token])]
        if len(contexts.part(for_check=False)):
            attempts.append(Attempt(HELD, [token]))
        for attempt in attempts:
            promising.pop(token, None)
            yield attempt
            if token in promising:
                yield replace(attempt, start=promising[token].row)

    def _learn(
        self, batch: dict[int, Attempt], recipe: Recipe, contexts: dict[int, Contexts]
    ) -> Steps[Tensor]:
        hold = None
        if recipe is HELD:
            held = Contexts.pool([contexts[t].part(for_check=False) for t in batch], HOLD_CONTEXTS)
            aims = [_aim(self._library.share(token)) for token in batch]
            anchors = yield from Anchors.of(self.model, self.workshop.text_head, held, positions=1)
            written = self._library.written
            whitening = torch.from_numpy(written["whitening"]) if written else None
            hold = Hold(anchors, HOLD_CONTEXTS, torch.tensor(aims), whitening)
        start = torch.stack([self._start(attempt) for attempt in batch.values()])
        options = {t: self._answers(t) if recipe is HELD else [a.answer] for t, a in batch.items()}
        return (yield from self._training.learn(options, start, recipe, hold))

    def _start(self, attempt: Attempt) -> Tensor:
        if attempt.start is None:
            return self._rows(attempt.answer).mean(0)
        return torch.from_numpy(attempt.start).to(self.model.device) * embedding_scale(self.model)

    def _answers(self, token: int) -> Answers:
        """After a quote, a model would rather write a word without its leading space."""
        bare = encode_tail(self.model.tokenizer, self.workshop.vocabulary.texts[token].strip())
        return [[token], *[bare] * (bare != [token] and 0 < len(bare) <= LONGEST_BARE)]

    def _check_harm(
        self,
        answers: dict[int, list[int]],
        learned: Tensor,
        contexts: dict[int, Contexts],
        is_held: bool,
    ) -> Steps[list[Repair]]:
        """On contexts that training did not use. A trained token's predictions must stay as they
        were. An untrained one's were noise, so there the loss on the real text must not rise."""
        ids, scale = list(answers), embedding_scale(self.model)
        original = self._rows(ids)
        met = [token for token in ids if len(contexts[token])]
        if met:
            unseen = [contexts[t].part(for_check=True) if is_held else contexts[t] for t in met]
            kept_back = Contexts.pool(unseen, CHECK_CONTEXTS)
            anchors = yield from Anchors.of(self.model, self.workshop.text_head, kept_back, AFTER)
        repairs: dict[int, Repair] = {}
        todo = ids
        for retreat in RETREATS if is_held else RETREATS[:1]:
            # Rounded as a saved model will hold them, so that what is checked is what is saved.
            rows = (original.lerp(learned, retreat) / scale).to(self.model.stored_dtype).float()
            harms = dict.fromkeys(todo, (0.0, 0.0))
            if checked := [token for token in todo if token in met]:
                moved = yield from anchors.measure(
                    [met.index(t) for t in checked],
                    CHECK_CONTEXTS,
                    rows[[ids.index(t) for t in checked]] * scale,
                    is_held,
                )
                for token, nats in zip(checked, moved.tolist(), strict=True):
                    harms[token] = nats[0], sum(nats)
            for token, (next_token, total) in harms.items():
                spelling = answers[token] if answers[token] != [token] else []
                row, share = rows[ids.index(token)].cpu().numpy(), self._library.share(token)
                repair = Repair(token, None, spelling, share, next_token, total, row)
                reason = harm_reason(repair)
                repairs[token] = repair.left_alone(reason) if reason else repair
            todo = [token for token in todo if repairs[token].reason]
        return list(repairs.values())

    def _check_help(self, repairs: list[Repair]) -> Steps[dict[int, float]]:
        """Shares passed of prompts that training did not use, and that do not score the fix."""
        patch = self.patch([repair for repair in repairs if not repair.reason])
        passes, total = dict.fromkeys(patch.ids, 0), len(self._checks)
        for probe in self._checks if patch.ids else ():
            for token, outcome in (yield from self.workshop.test(probe, patch.ids, patch)).items():
                passes[token] += outcome.passed
        return {token: count / total for token, count in passes.items()}

    @torch.no_grad()
    def _rows(self, ids: list[int]) -> Tensor:
        layer = self.model.module.get_input_embeddings()
        rows: Tensor = layer(torch.tensor(ids, device=self.model.device)).float()
        return rows

    @cached_property
    def _checks(self) -> list[Probe]:
        return [compile_probe(spec, self.model) for spec in load_lessons().check_prompts()]

    @cached_property
    def _speller(self) -> Speller:
        return Speller(self.workshop.results, self.workshop.encode)


def _with_history(repair: Repair, earlier: Repair | None) -> Repair:
    """A token that is left alone keeps the reason of each attempt."""
    if repair.reason and earlier and earlier.reason:
        return repair.left_alone(f"{earlier.reason}; then {repair.reason}")
    return repair


def _aim(share: float) -> float:
    """Frequent tokens make up most of what follows a patch in real text, so they may move least."""
    share = max(share, RARE)
    return min(AIM * math.sqrt(RARE / share), 0.3 * TOKEN_COST_LIMIT / share)
