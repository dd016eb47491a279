"""The tokens that `--allow` names."""

import re
from collections.abc import Iterable, Sequence

from glitchprober.engine.errors import InputError
from glitchprober.engine.escapes import quoted, unescaped
from glitchprober.engine.records.vocabulary import Vocabulary


def as_allow_options(allow: int | str | Iterable[int | str]) -> list[str]:
    """What a Python caller gives, as it would be typed."""
    return [str(allow)] if isinstance(allow, int | str) else list(map(str, allow))


def allowed_ids(typed: Sequence[str], vocabulary: Vocabulary) -> set[int]:
    """A number is an id. Anything else is a token's text, as it is or as it is shown."""
    allowed: set[int] = set()
    for entry in typed:
        if re.fullmatch("[0-9]{1,9}", entry):
            if int(entry) >= len(vocabulary):
                raise InputError(f"--allow names id {entry}, which has no embedding row.")
            allowed.add(int(entry))
            continue
        spellings = {entry, unescaped(entry)} - {""}
        named = {token for token, text in enumerate(vocabulary.texts) if text in spellings}
        if not named:
            raise InputError(
                f"--allow names {quoted(entry)}, and no token with a row has that text. "
                "Mind a leading space, or give the id."
            )
        allowed |= named
    return allowed
