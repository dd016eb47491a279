from itertools import islice
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from engine.detect.control import control_words
from engine.model.prompts import compile_probe
from engine.model.tokens import read_vocabulary
from engine.repair import syllabus
from profiles.probe import load_probe
from tests.helpers import finish, load


def test_a_lesson_that_common_words_fail_is_dropped_unless_all_are(copier, monkeypatch):
    known, unknown = load_probe("copy"), load_probe("paper")
    courses = [[(unknown, "'"), (known, "]")], [(unknown, "'")]]
    monkeypatch.setattr(syllabus, "load_lessons", lambda: SimpleNamespace(courses=lambda: courses))
    model = load(copier.folder)
    vocabulary = read_vocabulary(model)
    fit = finish(syllabus.fit_courses(model, vocabulary.texts, control_words(vocabulary)))
    assert [[lesson.tail_ids for lesson in course] for course in fit] == [
        [compile_probe(spec, model).tail_ids] for spec in (known, unknown)
    ]


@given(st.floats(0, 1), st.integers(1, 200))
def test_requests_get_their_share_of_any_number_of_steps(share, steps):
    lessons = list(islice(syllabus.timetable([["a", "b"], ["x", "y", "z"]], share), steps))
    requests = [lesson for course, lesson in lessons if course == 1]
    assert abs(len(requests) - share * steps) <= 0.501
    assert requests == list("xyz" * steps)[: len(requests)]
