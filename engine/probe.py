"""A probe compiled for one tokenizer, and the rule that judges a reply."""

from pydantic import BaseModel

from profiles.probe import Match


class Probe(BaseModel, frozen=True):
    """The prompt for a token is `head_ids + [its id] + tail_ids`."""

    name: str
    head_ids: list[int]
    tail_ids: list[int]
    eos_ids: list[int]
    max_new_tokens: int
    match: Match
    head_text: str
    tail_text: str

    @property
    def positions(self) -> int:
        """What a row costs in the first pass."""
        return 1 + len(self.tail_ids)

    @property
    def longest(self) -> int:
        """The most positions that the model sees."""
        return len(self.head_ids) + self.positions + self.max_new_tokens - 1


def judge(match: Match, text: str, reply: str, complete: bool) -> bool | None:
    """Whether `reply` repeats `text`, or None while more of the reply could change that."""
    if not complete:
        reply = reply.rstrip("\ufffd")  # perhaps a character whose other bytes are yet to come
    text, reply = text.strip(), reply.strip()
    if match != "verbatim":
        text, reply = text.casefold(), reply.casefold()
    if not text:
        return False
    if reply.startswith(text) if match == "starts" else text in reply:
        return True
    if complete or (match == "starts" and not text.startswith(reply)):
        return False
    return None
