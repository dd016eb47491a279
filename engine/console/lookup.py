"""Which tokens a user means by what they typed."""

import difflib
from collections.abc import Callable

from glitchprober.engine.errors import InputError
from glitchprober.engine.records.console import Answer, Question
from glitchprober.engine.records.vocabulary import piece_as_text
from glitchprober.engine.runs.results import Results

MOST_TOKENS = 256
LONGEST_WORD = 8  # tokens; a longer text is a sentence, even without spaces
NEAREST = 5


def look_up(question: Question, results: Results, encode: Callable[[str], list[int]]) -> Answer:
    vocabulary, text = results.vocabulary, question.text
    if question.id is not None:
        if not 0 <= question.id < len(vocabulary):
            raise InputError(
                f"There is no id {question.id}: ids go from 0 to {len(vocabulary) - 1}."
            )
        return Answer(text=vocabulary.texts[question.id], ids=[question.id])
    if not text:
        raise InputError("Give a token, some text, or an id.")
    for form in (text, piece_as_text(text)):
        entries = [
            token
            for token, entry in enumerate(vocabulary.texts)
            if entry == form and vocabulary.reasons.get(token) != "partial-utf8"
        ]
        if entries:  # by id, since encoding the text may yield other tokens
            return Answer(text=form, ids=[min(entries, key=vocabulary.unreachable.__getitem__)])
    ids = encode(text[: 100 * MOST_TOKENS])
    if not 0 < len(ids) <= MOST_TOKENS or max(ids) >= len(vocabulary):
        raise InputError(
            f"The text must come to between 1 and {MOST_TOKENS} of the model's tokens."
        )
    is_asked = question.probe or question.prompt
    if not is_asked and len(ids) > 1 and (len(text.split()) > 1 or len(ids) > LONGEST_WORD):
        return Answer(text=text, ids=ids, mode="continued")
    return Answer(text=text, ids=ids, nearest=[t for t in _nearest(text, results) if t not in ids])


def _nearest(text: str, results: Results) -> list[int]:
    """Entries most like the text or one of its words, whatever their case and spacing."""
    whole = text.strip().casefold()
    words = {whole, *sorted(whole.split(), key=len)[-3:]}
    entries = [entry.strip().casefold() for entry in results.vocabulary.texts]
    scores: dict[int, float] = {}
    for word in (word for word in words if len(word) > 2):
        matcher = difflib.SequenceMatcher(b=word)
        for token, entry in enumerate(entries):
            if entry[:2] == word[:2] or entry[-3:] == word[-3:] or word in entry:
                matcher.set_seq1(entry)
                if matcher.real_quick_ratio() > 0.6 and (ratio := matcher.ratio()) > 0.6:
                    scores[token] = max(scores.get(token, 0), ratio * len(word))
    return sorted(scores, key=lambda token: -scores[token])[:NEAREST]
