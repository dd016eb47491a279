"""Counts the examples of a data set that would teach a model to stop."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass
class StopTally:
    stop_tokens: Mapping[int, str]  # id and text
    examples: int = 0  # that are as the model gets them: ids, and chats that end with an answer
    showing: int = 0  # of those, with a stop token
    labelled: int = 0  # of those, with labels
    masked: int = 0  # of those, with labels that leave out every stop token
    has_text: bool = False  # to which a trainer may yet add a stop token
    text_shows: bool = False

    def see_ids(self, ids: list[Any], labels: Any) -> None:
        if ids and isinstance(ids[0], list):  # a batch
            is_labelled = isinstance(labels, list) and len(labels) == len(ids)
            for row, row_ids in enumerate(ids):
                self.see_ids(row_ids, labels[row] if is_labelled else None)
            return
        self.examples += 1
        if any(token in ids for token in self.stop_tokens):
            self.showing += 1
            if isinstance(labels, list) and len(labels) == len(ids):
                self.labelled += 1
                self.masked += not any(token in labels for token in self.stop_tokens)

    def see_answer(self, ending: str) -> None:
        self.examples += 1
        self.showing += any(text in ending for text in self.stop_tokens.values())

    def see_text(self, text: str) -> None:
        self.has_text = True
        if not self.text_shows:
            self.text_shows = any(stop in text for stop in self.stop_tokens.values())
