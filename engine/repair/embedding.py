"""The embedding repair: a new input row for each token. Text without them is untouched."""

import math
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
from engine.repair.syllabus import fit_courses
from engine.repair.training import Answers, Hold, Recipe, Training
from engine.repair.treatment import Attempt, Result, held_attempt, treat, untrained_attempts
from engine.runs.fixes import Repair
from engine.steps import Steps
from engine.vocabulary import Floats
from profiles.lessons import load_lessons

HOLD_CONTEXTS = 3 * CHECK_CONTEXTS
AIM = 0.065  # KL right after a rare token, in nats, that training steers for
RARE = 5e-6  # a frequency
RETREATS = (1, 0.7, 0.45)  # shares of the learned change to try, until one does no harm
SWAY_LIMIT = 0.15  # in nats
LONGEST_BARE = 3
CHECKS_TO_PASS = 0.8
SECOND_AIM = 1.4  # times the first


class EmbeddingMethod(Method):
    def prepare(self, tokens: list[int]) -> Steps[None]:
        workshop, words = self.workshop, self.workshop.common_words
        self._library = yield from workshop.library(tokens)
        if (courses := workshop.resident.courses) is None:
            courses = yield from fit_courses(self.model, workshop.vocabulary.texts, words)
            workshop.resident.courses = courses
        typical = self._rows(words).norm(dim=1).median()
        self._training = Training(self.model, courses, float(typical), self.report)

    def patch(self, repairs: list[Repair]) -> Patch:
        return EmbeddingPatch(self.model, repairs)

    def repair(self, block: list[int]) -> Steps[list[Repair]]:
        """Takes all tokens through their treatments, with like attempts in one batch."""
        contexts = {token: self._contexts(token) for token in block}
        treatments = {token: treat(self._attempts(token, contexts[token])) for token in block}
        waiting = {token: next(treatment) for token, treatment in treatments.items()}
        repairs: dict[int, Repair] = {}
        while waiting:
            for recipe in dict.fromkeys(attempt.recipe for attempt in waiting.values()):
                batch = {t: waiting.pop(t) for t in list(waiting) if waiting[t].recipe is recipe}
                for result in (yield from self._attempt(batch, recipe, contexts)):
                    token = result.repair.id
                    try:
                        waiting[token] = treatments[token].send(result)
                    except StopIteration as end:
                        repairs[token] = end.value
        return [repairs[token] for token in block]

    def settle(self, repairs: list[Repair]) -> Steps[list[Repair]]:
        """Punctuation is followed by a few idioms. A text that favours an unlikely one meets the
        same change at every occurrence, so there small changes do not average out."""
        vocabulary, by_id = self.workshop.vocabulary, {repair.id: repair for repair in repairs}
        for token, repair in by_id.items():
            is_exempt = vocabulary.texts[token][-1:].isalpha() or vocabulary.looks_untrained[token]
            if repair.row is not None and repair.share > RARE and not is_exempt:
                unseen = self._contexts(token).part(for_check=True)
                anchors = yield from Anchors.of(self.model, self.workshop.text_head, unseen, 1)
                sway = anchors.sway(self._as_read(repair.row))
                if not sway <= SWAY_LIMIT:
                    reason = f"harm: the likely tokens after it move by {sway:.2f} nats"
                    by_id[token] = repair.left_alone(reason)
        return (yield from super().settle(list(by_id.values())))

    def _contexts(self, token: int) -> Contexts:
        is_trained = not self.workshop.vocabulary.looks_untrained[token]
        return self._library.contexts(token, HOLD_CONTEXTS + CHECK_CONTEXTS, is_trained)

    def _attempts(self, token: int, contexts: Contexts) -> list[Attempt]:
        vocabulary, attempts = self.workshop.vocabulary, []
        if vocabulary.looks_untrained[token]:
            spelling = self._speller.spell(token)
            attempts += untrained_attempts(token, spelling, vocabulary.indicator[token])
        if len(contexts.part(for_check=False)):
            attempts.append(held_attempt(token, self._for_requests))
        return attempts

    def _attempt(
        self, batch: dict[int, Attempt], recipe: Recipe, contexts: dict[int, Contexts]
    ) -> Steps[list[Result]]:
        rows = yield from self._learn(batch, recipe, contexts)
        answers = {token: attempt.answer for token, attempt in batch.items()}
        repairs = yield from self._check_harm(answers, rows, contexts, recipe.is_held)
        patch, shares = self.patch([repair for repair in repairs if not repair.reason]), []
        for probes in self._checks:
            shares.append((yield from self._check_help(patch, probes)))
        results = []
        for repair in repairs:
            passed, row = tuple(share.get(repair.id, 0) for share in shares), repair.row
            if not repair.reason and max(passed) < CHECKS_TO_PASS:
                reason = f"no harmless patch helps: it passed {max(passed):.0%} of the checks"
                repair = repair.left_alone(reason)
            results.append(Result(repair, row, passed))
        return results

    def _learn(
        self, batch: dict[int, Attempt], recipe: Recipe, contexts: dict[int, Contexts]
    ) -> Steps[Tensor]:
        hold = None
        if recipe.is_held:
            held = Contexts.pool([contexts[t].part(for_check=False) for t in batch], HOLD_CONTEXTS)
            aims = [
                _aim(self._library.share(t)) * (1 if a.start is None else SECOND_AIM)
                for t, a in batch.items()
            ]
            anchors = yield from Anchors.of(self.model, self.workshop.text_head, held, positions=1)
            written = self._library.written
            whitening = torch.from_numpy(written["whitening"]) if written else None
            hold = Hold(anchors, HOLD_CONTEXTS, torch.tensor(aims), whitening)
        start = torch.stack([self._start(attempt) for attempt in batch.values()])
        options = {t: self._answers(t) if recipe.is_held else [a.answer] for t, a in batch.items()}
        return (yield from self._training.learn(options, start, recipe, hold))

    def _start(self, attempt: Attempt) -> Tensor:
        if attempt.start is None:
            return self._rows(attempt.answer).mean(0)
        return self._as_read(attempt.start)

    def _as_read(self, row: Floats) -> Tensor:
        return torch.tensor(row, device=self.model.device) * embedding_scale(self.model)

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

    def _check_help(self, patch: Patch, probes: list[Probe]) -> Steps[dict[int, float]]:
        """Shares passed of prompts that training did not use, and that do not score the fix."""
        passes = dict.fromkeys(patch.ids, 0)
        for probe in probes if patch.ids else ():
            for token, outcome in (yield from self.workshop.test(probe, patch.ids, patch)).items():
                passes[token] += outcome.passed
        return {token: count / len(probes) for token, count in passes.items()}

    @torch.no_grad()
    def _rows(self, ids: list[int]) -> Tensor:
        layer = self.model.module.get_input_embeddings()
        rows: Tensor = layer(torch.tensor(ids, device=self.model.device)).float()
        return rows

    @property
    def _for_requests(self) -> bool:
        """Whether the scan's probe asks in words, where the others show examples."""
        return self.workshop.manifest.probe.match != "starts"

    @cached_property
    def _checks(self) -> list[list[Probe]]:
        """The patterns, and before them the requests if the scan's probe is one."""
        patterns, requests = load_lessons().check_prompts()
        kinds = [requests] * self._for_requests + [patterns]
        return [[compile_probe(spec, self.model) for spec in kind] for kind in kinds]

    @cached_property
    def _speller(self) -> Speller:
        return Speller(self.workshop.results, self.workshop.encode)


def _aim(share: float) -> float:
    """Frequent tokens make up most of what follows a patch in real text, so they may move least."""
    share = max(share, RARE)
    return min(AIM * math.sqrt(RARE / share), 0.3 * TOKEN_COST_LIMIT / share)
