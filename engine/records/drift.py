"""What is recorded about the rows that have drifted between two related models."""

import unicodedata
from collections import Counter
from collections.abc import Iterable
from typing import Literal, Self

from pydantic import BaseModel

Side = Literal["input", "output"]


class DriftedRow(BaseModel, frozen=True):
    id: int
    text: str
    side: Side
    cosine: float  # of the row with what it was
    fall: float  # in the log-odds of the token's own id, in nats


class ScriptTotal(BaseModel, frozen=True):
    script: str
    lost: int  # tokens that drifted or newly broke
    tokens: int


class Drift(BaseModel, frozen=True):
    rows: list[DriftedRow] = []  # the greatest fall first
    untested: int = 0  # rows that moved far, beyond the number that there was time to test
    retied: list[int] = []  # drifted output rows that have become their input rows

    @property
    def ids(self) -> list[int]:
        return list(dict.fromkeys(row.id for row in self.rows))

    def without(self, tokens: set[int]) -> Self:
        rows = [row for row in self.rows if row.id not in tokens]
        retied = [token for token in self.retied if token not in tokens]
        return self.model_copy(update={"rows": rows, "retied": retied})


def script_of(text: str) -> str:
    """That of the first letter, as Unicode names it."""
    for char in text:
        if char.isalpha():
            name = unicodedata.name(char, "other").split()[0]
            return name if name == "CJK" else name.capitalize()
    return "No letters"


def totals_by_script(lost: Iterable[int], texts: list[str]) -> list[ScriptTotal]:
    """The largest share first."""
    counts = Counter(script_of(texts[token]) for token in set(lost))
    sizes = Counter(map(script_of, texts)) if counts else Counter()
    totals = [ScriptTotal(script=name, lost=n, tokens=sizes[name]) for name, n in counts.items()]
    return sorted(totals, key=lambda total: (-total.lost / total.tokens, total.script))
