"""Learns input rows for many tokens at once, with the model frozen."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor

from engine.model.kernels.onednn import rounding
from engine.model.loading import LanguageModel
from engine.repair.hold import Hold
from engine.repair.patch import leading_rows
from engine.repair.syllabus import Lesson, timetable
from engine.steps import Steps

Answers = list[list[int]]  # ways to write a token's text
Task = tuple[int, list[int]]  # a token, and the answer to teach


@dataclass(frozen=True)
class Recipe:
    steps: int  # at most
    least_steps: int
    streak: int  # lessons passed in a row, each before its own step, that make a token done
    rate: float  # of the first step, as a share of a typical row's norm
    memory: float  # Adam's second beta
    sure: float  # the loss under which a lesson counts as passed
    closing: float = 0.0  # the weight of also learning where the answer ends
    requests: float = 0.2  # their share of the steps; one has three times a pattern's positions
    is_held: bool = False  # to the token's behaviour in its contexts


MOMENTUM, AVERAGING = 0.7, 0.75
TRIAL_LESSONS = 2
HARD_LESSON = 0.3  # a loss, above which a held row is pulled only by its root
MAX_STRETCH = 30.0


class _Adam:
    """With one step size for each row. `averaged` smooths out the last lessons' pull."""

    def __init__(self, start: Tensor, memory: float, hold: Hold | None) -> None:
        self.rows, self.averaged = start.clone(), start.clone()
        self._velocity, self._power = torch.zeros_like(start), start.new_zeros(len(start))
        self._memory, self._hold, self._steps = memory, hold, 0

    def step(self, active: Tensor, gradient: Tensor, rate: float) -> None:
        self._steps += 1
        gradient, memory = gradient.nan_to_num(0, 0, 0), self._memory
        self._velocity[active] = self._velocity[active].lerp(gradient, 1 - MOMENTUM)
        rows, both = self.rows[active], torch.stack([gradient, self._velocity[active]], 1)
        if self._hold:
            both = self._hold.turn(active, both)
            rows = self._hold.decayed(active, rows)
        self._power[active] = self._power[active].lerp((gradient * both[:, 0]).sum(1), 1 - memory)
        size = (self._power[active] / (1 - memory**self._steps)).clamp(min=1e-24).sqrt()
        self.rows[active] = rows - rate * both[:, 1] / size[:, None] / (1 - MOMENTUM**self._steps)
        self.averaged[active] = self.averaged[active].lerp(self.rows[active], 1 - AVERAGING)


class Training:
    def __init__(
        self,
        model: LanguageModel,
        courses: list[list[Lesson]],
        typical_norm: float,
        report: Callable[[float], None],
    ) -> None:
        self._model, self._courses, self._norm, self._report = model, courses, typical_norm, report

    def learn(
        self, answers: dict[int, Answers], start: Tensor, recipe: Recipe, hold: Hold | None
    ) -> Steps[Tensor]:
        """Rows [tokens, width] with which the model gives each token's answer. A token leaves the
        batch when it is done."""
        adam = _Adam(start, recipe.memory, hold)
        if hold:
            yield from hold.survey(start)
        tasks = []
        for each in self._courses:
            tasks.append((yield from self._easiest(each, answers, start)))
        stretches = [self._stretch([answer[0] for _, answer in batch]) for batch in tasks]
        streak = start.new_zeros(len(answers))
        active = torch.arange(len(answers), device=start.device)
        lessons = islice(timetable(self._courses, recipe.requests), recipe.steps)
        for step, (course, lesson) in enumerate(lessons):
            chosen, rows = active.tolist(), adam.rows[active].requires_grad_()
            closing = [lesson.closing] * bool(recipe.closing)
            asked = [(tasks[course][n][0], tasks[course][n][1] + closing) for n in chosen]
            with torch.enable_grad():
                losses = self._copy_losses(lesson, asked, rows, stretches[course][active])
                loss = goal = losses.sum(1)
                if closing:
                    ends = losses[range(len(asked)), [len(answer) - 1 for _, answer in asked]]
                    loss, goal = loss - ends, loss - (1 - recipe.closing) * ends
                if hold:  # no one lesson is worth much harm
                    goal = 2 * (goal + HARD_LESSON).sqrt()
                [gradient] = torch.autograd.grad(goal.sum(), rows)
            if hold:
                gradient = gradient + hold.gradient(active, rows, step)
            adam.step(active, gradient, recipe.rate * self._norm * (1 - 0.7 * step / recipe.steps))
            streak[active] = (streak[active] + 1) * (loss.detach() < recipe.sure)
            if step + 1 >= recipe.least_steps:
                active = active[streak[active] < recipe.streak]
            self._report((step + 1) / recipe.steps)
            yield
            if not len(active):
                break
        return adam.averaged

    def _easiest(
        self, course: list[Lesson], answers: dict[int, Answers], start: Tensor
    ) -> Steps[list[Task]]:
        """Each token with the answer that the model is nearest to giving in this course."""
        options = [(n, (t, a)) for n, (t, all_) in enumerate(answers.items()) for a in all_]
        losses = start.new_zeros(len(options))
        for lesson in course[:TRIAL_LESSONS] if len(options) > len(answers) else ():
            for first in range(0, len(options), len(answers)):
                numbers, tasks = zip(*options[first : first + len(answers)], strict=True)
                with torch.no_grad():
                    losses[first : first + len(tasks)] += self._copy_losses(
                        lesson, list(tasks), start[list(numbers)], start.new_ones(len(tasks), 1)
                    ).sum(1)
                yield
        best = {options[k][0]: options[k][1] for k in losses.argsort(descending=True).tolist()}
        return [best[number] for number in range(len(answers))]

    def _copy_losses(
        self, lesson: Lesson, tasks: list[Task], rows: Tensor, stretch: Tensor
    ) -> Tensor:
        """[tokens, longest answer]: the cross-entropy of each piece, and 0 after the last."""
        ids, answers = zip(*tasks, strict=True)
        length = max(map(len, answers))
        padded = [answer + answer[-1:] * (length - len(answer)) for answer in answers]
        prompts = [
            [i, *lesson.tail_ids, *answer[:-1]] for i, answer in zip(ids, padded, strict=True)
        ]
        targets = torch.tensor(padded, device=rows.device)
        with leading_rows(self._model, rows), rounding():
            logits = lesson.head.start(len(ids)).run(targets.new_tensor(prompts), length).float()
        leads = logits - logits.gather(-1, targets[..., None])  # of each rival over the answer
        losses = torch.cat([leads[:, :1] * stretch[:, None], leads[:, 1:]], 1).logsumexp(-1)
        lengths = targets.new_tensor([len(answer) for answer in answers])
        return losses * (torch.arange(length, device=rows.device) < lengths[:, None])

    @torch.no_grad()
    def _stretch(self, targets: list[int]) -> Tensor:
        """[tokens, vocabulary]. Untrained output rows nearly coincide, so their logits always do.
        Stretching each lead by how close the two rows are gives the loss a slope between them."""
        outputs = self._model.module.get_output_embeddings().weight
        own = outputs[targets].float()
        distances = torch.cat([torch.cdist(own, part.float()) for part in outputs.split(8192)], 1)
        usual = distances.median(1, keepdim=True).values
        stretch = (0.5 * usual / distances.clamp(min=1e-9)).clamp(1, MAX_STRETCH)
        return stretch.to(self._model.device)
