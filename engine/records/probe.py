"""A probe compiled for one tokenizer, and the rule that judges a reply."""

import re

from pydantic import BaseModel

from glitchprober.profiles.probe import Match


class Probe(BaseModel, frozen=True):
    """The prompt for a token is `head_ids + [its id] + tail_ids`."""

    name: str
    head_ids: list[int]
    tail_ids: list[int]
    eos_ids: list[int]
    suppressed_ids: list[int] = []  # never chosen, since they would take over every reply
    max_new_tokens: int
    match: Match
    head_text: str
    tail_text: str

    @property
    def positions(self) -> int:
        """What a row costs in the first pass."""
        return 1 + len(self.tail_ids)

    @property
    def asks_for_the_token(self) -> bool:
        return self.match not in ("spelling", "length")

    @property
    def can_fail_early(self) -> bool:
        return self.match in ("starts", "length")

    @property
    def longest(self) -> int:
        """The most positions that the model sees."""
        return len(self.head_ids) + self.positions + self.max_new_tokens - 1


def judge(match: Match, text: str, reply: str, complete: bool) -> bool | None:
    """Whether `reply` is right for `text`, or None while more of the reply could change that."""
    if match == "length":
        number = re.search(r"[0-9]+" if complete else r"[0-9]+(?=[^0-9])", reply)
        return number[0] == str(len(text.strip())) if number else False if complete else None
    if match == "spelling":
        return judge("starts", "-".join("".join(text.split())), reply, complete)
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
