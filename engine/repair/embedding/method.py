"""The embedding repair of a block of tokens: contexts, input rows, output rows, and the gate."""

from collections import defaultdict

import torch
from torch import Tensor

from glitchprober.engine.model.source import Source
from glitchprober.engine.repair.embedding import gate
from glitchprober.engine.repair.embedding.contexts import Contexts, ContextWriter
from glitchprober.engine.repair.embedding.input_rows import InputTraining
from glitchprober.engine.repair.embedding.patch import EmbeddingPatch
from glitchprober.engine.repair.embedding.reference import RowPair, read_reference
from glitchprober.engine.repair.embedding.student import copying_states
from glitchprober.engine.repair.embedding.teachers import Teacher, Teachers
from glitchprober.engine.repair.embedding.training_data import training_data_for
from glitchprober.engine.repair.method import Method
from glitchprober.engine.repair.patch import Patch
from glitchprober.engine.runs.fixes import Repair
from glitchprober.engine.runs.scorecards import TokenScore
from glitchprober.engine.steps import Steps

OTHER_TOKENS = 4
NO_TEACHER = "no teacher: it has no spelling. Give it a meaning with --as, or ban it"


class EmbeddingMethod(Method):
    def prepare(self, tokens: list[int]) -> Steps[None]:
        setup, plan = self.setup, self.plan
        self._broken = setup.results.broken
        self._chooser = Teachers(setup, plan.meanings, plan.drifted)
        self._reference: dict[int, RowPair] = {}
        if plan.reference:
            wanted = [t for t in tokens if self._broken[t] or t in plan.drifted]
            wanted = [token for token in wanted if token not in plan.meanings]
            self._reference = yield from read_reference(setup, Source(*plan.reference), wanted)
        self._teachers = yield from self._chooser.choose(tokens, self._reference)
        self.obstacles = {token: NO_TEACHER for token in tokens if token not in self._teachers}
        if self._teachers:
            self._data = yield from training_data_for(setup, plan)

    def patch(self, repairs: list[Repair]) -> Patch:
        return EmbeddingPatch(self.model, repairs)

    def repair(self, block: list[int]) -> Steps[list[Repair]]:
        alike = defaultdict(list)
        for teacher in map(self._teachers.__getitem__, block):
            cure = teacher.kind == "reference", teacher.changes_input, teacher.changes_output
            alike[cure].append(teacher)
        repairs = []
        for teachers in alike.values():
            repairs += yield from self._repair_alike(teachers)
        return repairs

    def _repair_alike(self, teachers: list[Teacher]) -> Steps[list[Repair]]:
        data, model = self._data, self.model
        tokens = torch.tensor([teacher.token for teacher in teachers], device=model.device)
        old = RowPair(model.embeddings[tokens].float(), data.layer.rows(tokens))
        to_train, held_out = yield from self._contexts(teachers)
        if teachers[0].kind == "reference":
            copied = [self._reference[teacher.token] for teacher in teachers]
            inputs = model.as_stored(torch.stack([pair.input for pair in copied]), "input")
            outputs = model.as_stored(torch.stack([pair.output for pair in copied]), "output")
        else:
            inputs, outputs = yield from self._learn(teachers, tokens, old, to_train)
        if not teachers[0].changes_input:
            inputs = old.input
        if model.must_stay_tied:
            inputs = outputs = inputs if teachers[0].changes_input else outputs
        before = yield from gate.measure(data, held_out, teachers, *old)
        after = yield from gate.measure(data, held_out, teachers, inputs, outputs)
        repairs = []
        for n, teacher in enumerate(teachers):
            # Non-finite rows were replaced as the model loaded, so they have not been measured.
            was = None if teacher.token in model.non_finite_ids else before[n]
            score = TokenScore(id=teacher.token, teacher=teacher.kind, before=was, after=after[n])
            repairs.append(self._decide(teacher, score, RowPair(inputs[n], outputs[n])))
        return repairs

    def _learn(
        self, teachers: list[Teacher], tokens: Tensor, old: RowPair, contexts: list[Contexts]
    ) -> Steps[RowPair]:
        data, settings = self._data, self.plan.training
        layer, fit = data.layer, data.output_fit
        inputs, outputs = old
        if teachers[0].changes_input:
            training = InputTraining(layer, teachers, settings)
            trained = yield from training.train(contexts, data.prompts, self.report)
            inputs = self.model.as_stored(trained, "input")
        if teachers[0].changes_output:
            # A row must not be written where a prompt asks for another token.
            others = self.model.embeddings[self.setup.common_words[-OTHER_TOKENS:]]
            prompts = data.prompts[: settings.fit_prompts]
            copying = yield from copying_states(layer, prompts, torch.cat([inputs, others]))
            outputs = self.model.as_stored(fit.fit(tokens, fit.guess(teachers), copying), "output")
        return RowPair(inputs, outputs)

    def _contexts(self, teachers: list[Teacher]) -> Steps[tuple[list[Contexts], list[Contexts]]]:
        """To train on, and held out. An input row that stays as it is needs none."""
        if not teachers[0].changes_input:
            return [], []
        data, shapes = self._data, self.plan.training.shapes
        reference = [
            Repair(teacher.token, row=self._reference[teacher.token].input.cpu().numpy())
            for teacher in teachers
            if teacher.kind == "reference"
        ]
        random = torch.Generator().manual_seed(self.settings.seed + teachers[0].token)
        writer = ContextWriter(data.layer, teachers, self.patch(reference), random)
        pairs = []
        for shape in shapes:
            pairs.append((yield from writer.from_passages(data.passages, shape)))
        kept = yield from writer.from_kept_text(self.setup.text_head, data.keep, shapes[0])
        if kept:
            pairs.append(kept)
        return [pair[0] for pair in pairs], [pair[1] for pair in pairs if len(pair[1].owners)]

    def _decide(self, teacher: Teacher, score: TokenScore, rows: RowPair) -> Repair:
        token, model = teacher.token, self.model
        if reason := gate.refusal(score, self._broken[token]):
            return Repair(token, reason)
        changes_both = token in model.non_finite_ids or model.must_stay_tied
        return Repair(
            token,
            spelling=self._chooser.spell(token) if self._broken[token] else [],
            row=rows.input.cpu().numpy() if teacher.changes_input or changes_both else None,
            output_row=rows.output.cpu().numpy()
            if teacher.changes_output or changes_both
            else None,
            score=score,
        )
