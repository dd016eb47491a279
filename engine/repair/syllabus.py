"""The lessons that a model can learn from, and the order in which a batch takes them."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, cycle

import torch

from engine.detect.features import first_step_logprobs
from engine.model.decoding import FirstStep
from engine.model.loading import LanguageModel
from engine.model.passes import logprobs_of
from engine.model.prompts import compile_probe, encode_tail
from engine.model.rows import Head
from engine.steps import Steps
from profiles.lessons import load_lessons

CONTROL_WORDS = 5
WORST_CONTROL_LOSS = 2.0  # in nats, for the median word


@dataclass(frozen=True)
class Lesson:
    """A prompt to train on, with its head already run."""

    head: Head
    tail_ids: list[int]
    closing: int  # the token that follows the answer


def fit_courses(
    model: LanguageModel, texts: list[str], words: list[int]
) -> Steps[list[list[Lesson]]]:
    """The patterns, and the requests. One that the model fails on common `words` says nothing
    about a token, and would only drag its row about. A course with no other is kept whole."""
    words, courses = words[:: -(-len(words) // CONTROL_WORDS)], []
    for course in load_lessons().courses():
        lessons, fit = [], []
        for spec, ending in course:
            probe = compile_probe(spec, model)
            head = model.forward.head(probe.head_ids)
            lessons.append(Lesson(head, probe.tail_ids, encode_tail(model.tokenizer, ending)[0]))
            prompts = torch.tensor([[word, *probe.tail_ids] for word in words], device=model.device)
            logits = head.start(len(words)).advance(prompts)
            step = FirstStep(logits, logprobs_of(logits, prompts[:, 0]))
            logprobs = first_step_logprobs(words, step, texts)
            if -logprobs[:, 0].median() < WORST_CONTROL_LOSS:
                fit.append(lessons[-1])
            yield
        courses.append(fit or lessons)
    return courses


def timetable(courses: list[list[Lesson]], requests: float) -> Iterator[tuple[int, Lesson]]:
    """Lessons without end, each with its course. `requests` is the share of the second."""
    lessons = [cycle(course) for course in courses]
    for step in count():
        course = int(requests * (step + 1) + 0.5) - int(requests * step + 0.5)
        yield course, next(lessons[course])
