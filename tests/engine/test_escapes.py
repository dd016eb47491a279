import unicodedata

from hypothesis import given
from hypothesis import strategies as st

from engine.escapes import visible


@given(st.text(st.characters()))
def test_no_control_or_format_character_survives_and_nothing_is_lost(text):
    shown = visible(text)
    assert not {unicodedata.category(char) for char in shown} & {"Cc", "Cf", "Cs", "Zl", "Zp"}
    assert shown.encode("ascii", "backslashreplace").decode("unicode_escape") == text


def test_escapes_are_readable():
    assert visible("\x1b[0m\0\r\u202e\u200b é日") == r"\x1b[0m\x00\r\u202e\u200b é日"
