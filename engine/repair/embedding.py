"""The embedding repair: a new input row for each token. Text without them is untouched."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine.model.kernels.onednn import keep_rounded_copies
from engine.model.prompts import compile_probe, encode_tail
from engine.probe import Probe
from engine.repair.anchors import Anchors
from engine.repair.contexts import AFTER, Contexts
from engine.repair.embedding_patch import EmbeddingPatch, embedding_scale
from engine.repair.hold import Hold
from engine.repair.method import CHECK_CONTEXTS, Method, harm_reason
from engine.repair.patch import Patch
from engine.repair.syllabus import fit_courses
from engine.repair.training import Answers, Recipe, Training
from engine.repair.treatment import Attempt, Result, held_attempt, treat, untrained_attempts
from engine.runs.fixes import Repair
from engine.spelling import Speller
from engine.steps import Steps
from engine.vocabulary import Floats
from profiles.lessons import load_lessons


class _Layout(NamedTuple):
    contexts: int  # of each token
    positions: int  # that are read, from the token on
    # Lengths of other text before the contexts. A row that met only one length, or one such text,
    # would learn to behave there and nowhere else.
    preambles: tuple[int, ...]


HOLD = _Layout(3 * CHECK_CONTEXTS, 1, (48, 0, 96))
CHECK = _Layout(CHECK_CONTEXTS, AFTER, (112, 64, 16))
HOLD_WEIGHT = 10.0  # of the square sway against a lesson's loss
FREQUENT = 1e-4  # above this frequency, that weight grows with its root
RETREATS = (1, 0.87, 0.75, 0.6)  # shares of the learned change to try, until one does no harm
LONGEST_BARE = 3
CHECKS_TO_PASS = 0.8


class EmbeddingMethod(Method):
    def prepare(self, tokens: list[int]) -> Steps[None]:
        workshop, words = self.workshop, self.workshop.common_words
        keep_rounded_copies(self.model.module, self.model.free_memory() // 4)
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
        self._anchors: dict[tuple[bool, _Layout], Anchors] = {}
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
        self._anchors.clear()
        return [repairs[token] for token in block]

    def _contexts(self, token: int) -> Contexts:
        is_trained = not self.workshop.vocabulary.looks_untrained[token]
        return self._library.contexts(token, HOLD.contexts + CHECK.contexts, is_trained)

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
        repairs, sways = yield from self._check_harm(answers, rows, contexts, recipe.is_held)
        patch, shares = self.patch([repair for repair in repairs if not repair.reason]), []
        for probes in self._checks:
            shares.append((yield from self._check_help(patch, probes)))
        results = []
        for repair in repairs:
            passed, row = tuple(share.get(repair.id, 0) for share in shares), repair.row
            if not repair.reason and max(passed) < CHECKS_TO_PASS:
                reason = f"no harmless patch helps: it passed {max(passed):.0%} of the checks"
                repair = repair.left_alone(reason)
            room = self._sway_limit(repair.id) / max(sways[repair.id], 1e-6)
            results.append(Result(repair, row, passed, room))
        return results

    def _learn(
        self, batch: dict[int, Attempt], recipe: Recipe, contexts: dict[int, Contexts]
    ) -> Steps[Tensor]:
        hold, tokens = None, list(batch)
        if recipe.is_held:
            held = {token: contexts[token].part(for_check=False) for token in tokens}
            anchors = yield from self._anchored(held, True, HOLD)
            originals, written = self._rows(tokens), self._library.written
            shares = originals.new_tensor([self._library.share(token) for token in tokens])
            weights = HOLD_WEIGHT * (shares / FREQUENT).clamp(min=1).sqrt()
            whitening = written["whitening"] if written else np.eye(originals.shape[1])
            freedoms = originals.new_tensor([attempt.freedom for attempt in batch.values()])
            hold = Hold(
                anchors, tokens, originals, weights, freedoms, originals.new_tensor(whitening)
            )
        start = torch.stack([self._start(attempt) for attempt in batch.values()])
        options = {t: self._answers(t) if recipe.is_held else [a.answer] for t, a in batch.items()}
        return (yield from self._training.learn(options, start, recipe, hold))

    def _anchored(
        self, contexts: dict[int, Contexts], is_held: bool, layout: _Layout
    ) -> Steps[Anchors]:
        """A second round finds its anchors ready."""
        ready = self._anchors.get((is_held, layout))
        if ready is None or not contexts.keys() <= set(ready.tokens):
            start, preambles = self.workshop.text_start, self._library.preambles(layout.preambles)
            heads = [self.model.forward.head(start + preamble) for preamble in preambles]
            self._anchors[is_held, layout] = yield from Anchors.of(
                self.model, heads, contexts, layout.contexts, layout.positions
            )
        return self._anchors[is_held, layout]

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
    ) -> Steps[tuple[list[Repair], dict[int, float]]]:
        """On contexts that training did not use. A trained token's predictions must stay as they
        were. An untrained one's were noise, so there the loss on the real text must not rise."""
        ids, scale = list(answers), embedding_scale(self.model)
        original = self._rows(ids)
        met = [token for token in ids if len(contexts[token])]
        if met:
            unseen = {t: contexts[t].part(for_check=True) if is_held else contexts[t] for t in met}
            anchors = yield from self._anchored(unseen, is_held, CHECK)
        repairs: dict[int, Repair] = {}
        sways: dict[int, float] = {}
        todo = ids
        for retreat in RETREATS if is_held else RETREATS[:1]:
            # Rounded as a saved model will hold them, so that what is checked is what is saved.
            rows = (original.lerp(learned, retreat) / scale).to(self.model.stored_dtype).float()
            harms = dict.fromkeys(todo, (0.0, 0.0, 0.0))
            if checked := [token for token in todo if token in met]:
                tried = rows[[ids.index(token) for token in checked]] * scale
                harm = yield from anchors.measure(checked, tried)
                nats = harm.divergence if is_held else harm.rise
                found = torch.stack([nats[:, 0], nats.sum(1), harm.square_sway[:, 0].sqrt()], 1)
                harms |= zip(checked, found.tolist(), strict=True)
            for token, (next_token, total, sway) in harms.items():
                spelling = answers[token] if answers[token] != [token] else []
                row, share = rows[ids.index(token)].cpu().numpy(), self._library.share(token)
                repair = Repair(token, None, spelling, share, next_token, total, row)
                sways.setdefault(token, sway)
                reason = harm_reason(repair)
                if is_held and not reason and not sway <= self._sway_limit(token):
                    reason = f"harm: the tokens that may follow it move by {sway:.2f} nats"
                repairs[token] = repair.left_alone(reason) if reason else repair
            todo = [token for token in todo if repairs[token].reason]
        return list(repairs.values()), sways

    def _sway_limit(self, token: int) -> float:
        """Each format follows punctuation with its own few idioms, which no contexts cover."""
        is_word = self.workshop.vocabulary.texts[token][-1:].isalnum()
        return self.settings.sway_limit * (1 if is_word else 0.5)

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
        workshop = self.workshop
        return Speller(workshop.vocabulary, workshop.results.failed, workshop.encode)
