"""Makes any text safe to show: what would act on a terminal, or not show at all, is spelled out."""

import re
import unicodedata

# Printable to Python, yet blank or without width on screen: joiners, fillers, variation selectors.
_INVISIBLE = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0"
    "\U000e0100-\U000e01ef]"
)
_ESCAPE = re.compile(  # of any character but a lone surrogate
    r"\\([\\nrt]|x(?i:[0-9a-f]{2})|u(?i:(?!d[89a-f])[0-9a-f]{4})|U(?i:00(0[1-9a-f]|10)[0-9a-f]{4}))"
)


def visible(text: str) -> str:
    """Token text or a reply. Backslashes are doubled, so that an escape means only one thing."""
    return printable(text.replace("\\", "\\\\"))


def printable(text: str) -> str:
    """A message or a name, on one line."""
    if not text.isprintable():
        text = "".join(char if char.isprintable() else _escape(char) for char in text)
    return _INVISIBLE.sub(lambda match: _escape(match[0]), text)


def quoted(text: str) -> str:
    """With its edges marked, since a leading space makes another token."""
    shown = visible(text)
    is_mark = unicodedata.category(shown[:1] or " ").startswith("M")  # it would sit on the quote
    return f'"{"◌" * is_mark}{shown}"'


def _escape(char: str) -> str:
    return char.encode("unicode_escape").decode("ascii")


def unescaped(text: str) -> str:
    """The reverse of `visible`, for what a user types. Any other backslash stays as it is."""
    return _ESCAPE.sub(lambda match: match[0].encode().decode("unicode_escape"), text)
