"""A field for a token, with completion from the vocabulary and a history."""

import re
from typing import ClassVar

from textual.binding import Binding, BindingType
from textual.suggester import Suggester
from textual.widgets import Input

from glitchprober.engine.escapes import unescaped, visible
from glitchprober.engine.records.console import Question
from glitchprober.engine.runs.results import Results


def read_entry(entry: str) -> Question:
    if match := re.fullmatch(r"#([0-9]{1,12})", entry):
        return Question(id=int(match[1]))
    return Question(text=unescaped(entry))


class TokenInput(Input):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up", "recall(-1)", "Earlier", show=False, id="entry.earlier"),
        Binding("down", "recall(1)", "Later", show=False, id="entry.later"),
    ]

    def __init__(self, id: str) -> None:
        super().__init__(placeholder="a token, #id or a sentence", id=id, compact=True)
        self.suggester = _Completion(self)
        self.results: Results | None = None
        self._history: list[str] = []
        self._place = 0

    def remember(self, entry: str) -> None:
        self._history = [*(old for old in self._history if old != entry), entry]
        self._place, self.value = len(self._history) - 1, entry
        self.select_all()  # so that typing starts the next one

    def action_recall(self, step: int) -> None:
        self._place = min(max(self._place + step, 0), len(self._history))
        self.value = [*self._history, ""][self._place]
        self.cursor_position = len(self.value)


class _Completion(Suggester):
    """Offers the worst token that begins with what was typed."""

    def __init__(self, field: TokenInput) -> None:
        super().__init__(use_cache=False, case_sensitive=True)
        self._field = field

    async def get_suggestion(self, value: str) -> str | None:
        if not (results := self._field.results):
            return None
        start, texts = unescaped(value), results.vocabulary.texts
        found = (texts[t] for t in results.worst_first().tolist() if texts[t].startswith(start))
        return next((value + visible(text[len(start) :]) for text in found), None)
