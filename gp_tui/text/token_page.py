"""Why a token has its verdict, in words."""

import math

from glitchprober.engine.escapes import printable, quoted
from glitchprober.engine.records.diagnosis import Diagnosis, Likeness
from glitchprober.engine.records.vocabulary import Verdict
from glitchprober.engine.runs.results import Results
from glitchprober.gp_tui.text import phrases

REASONS = {
    "padding": "a spare row: no token has this id",
    "control": "a control token, which no probe asks for",
    "partial-utf8": "part of a character, which cannot be repeated alone",
    "blank": "only white space, which no probe can ask for",
}


def verdict_sentence(results: Results, token: int) -> str:
    verdict, vocabulary = Verdict(results.verdicts[token]), results.vocabulary
    role = vocabulary.role_of(token)
    if cause := results.cause(token):
        meaning = f"It is broken ({cause}): {phrases.CAUSE_MEANINGS[cause]}."
        return f"{meaning} It is {role}." if role else meaning
    if verdict == Verdict.untestable:
        return f"It is {role or REASONS[vocabulary.reasons[token]]}."
    if verdict == Verdict.unchecked:
        return "It has not been scanned."
    if verdict == Verdict.normal:
        return "It is healthy: the model repeats it when asked."
    if verdict == Verdict.glitch:  # of format 1
        return "It fails every probe, though it may work in running text."
    if not results.manifest.confirmation:
        return "It is fragile: it fails one probe, and no other test suits this model."
    return "It is fragile, not broken: it fails one probe, and works elsewhere."


def evidence(results: Results, token: int, likeness: Likeness | None) -> dict[str, str]:
    """By heading. What was not measured is left out."""
    found = {
        "In its place": _in_its_place(results, token),
        "Probability": _probability(results, token),
        "Its rows": _rows(results, token),
        "Spelling": _spelling(results, token, likeness),
        "Neighbours": _neighbours(results, likeness),
    }
    return {heading: text for heading, text in found.items() if text}


def stored_likeness(results: Results, token: int) -> Likeness | None:
    return results.diagnoses.get(token, Diagnosis()).likeness


def _in_its_place(results: Results, token: int) -> str:
    wrong = [reply for _, reply, passed in results.evidence(token) if not passed]
    said = [quoted(reply) if reply else "nothing" for reply in dict.fromkeys(wrong)]
    return f"Asked to repeat it, the model begins with {', '.join(said)}." if said else ""


def _probability(results: Results, token: int) -> str:
    places = {
        f"when asked for it ({printable(results.manifest.probe.name)})": float(
            results.probabilities[token]
        ),
        "in running text": results.diagnoses.get(token, Diagnosis()).text_probability,
    }
    shown = [
        f"{phrases.chance(value)} {place}"
        for place, value in places.items()
        if value is not None and not math.isnan(value)
    ]
    return f"The model gives it {', and '.join(shown)}." if shown else ""


def _rows(results: Results, token: int) -> str:
    vocabulary = results.vocabulary
    own = vocabulary.indicator[token]
    if math.isnan(own):
        return ""
    look = "untrained" if vocabulary.looks_untrained[token] else "trained"
    text = f"Its embedding looks {look}: {own:.2g} where the median token has 1, "
    text += f"and {(vocabulary.indicator < own).sum():,} of {len(vocabulary):,} rows have less."
    if vocabulary.output_looks_untrained[token] and not vocabulary.looks_untrained[token]:
        text += " Its output row looks untrained."
    if vocabulary.unreachable[token]:
        text += " No text encodes to it."
    return text


def _spelling(results: Results, token: int, likeness: Likeness | None) -> str:
    if not likeness:
        return ""
    if not likeness.spelling:
        return "No other tokens spell it, so a fix needs --as or --from. It can be banned."
    pieces = " ".join(quoted(results.vocabulary.texts[piece]) for piece in likeness.spelling)
    return pieces + (", which a fix teaches it to act as." if results.cause(token) else "")


def _neighbours(results: Results, likeness: Likeness | None) -> str:
    texts, broken = results.vocabulary.texts, results.broken
    return ", ".join(
        f"{quoted(texts[other])} {cosine:.2f}{' (broken)' if broken[other] else ''}"
        for other, cosine in (likeness.neighbours if likeness else [])
    )
