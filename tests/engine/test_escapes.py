import unicodedata

import pytest
from huggingface_hub import hf_hub_download
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len
from tokenizers import Tokenizer

from glitchprober.engine.escapes import quoted, visible
from glitchprober.gp_tui.widgets.token_table import _fit
from tests.helpers import REAL_MODELS

UNSAFE = {"Cc", "Cf", "Cs", "Zl", "Zp"}


@given(st.text(st.characters()))
def test_no_control_or_format_character_survives_and_nothing_is_lost(text):
    shown = visible(text)
    assert not {unicodedata.category(char) for char in shown} & UNSAFE
    assert shown.encode("ascii", "backslashreplace").decode("unicode_escape") == text


def test_escapes_are_readable():
    assert visible("\x1b[0m\0\r\u202e\u200b é日") == r"\x1b[0m\x00\r\u202e\u200b é日"


@pytest.mark.parametrize("name", [*REAL_MODELS, "FacebookAI/xlm-roberta-base"])
def test_no_token_of_a_real_vocabulary_acts_on_a_terminal_or_shifts_a_column(name):
    tokenizer = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    ids = [[token] for token in range(tokenizer.get_vocab_size())]
    shown = list(map(quoted, tokenizer.decode_batch(ids, skip_special_tokens=False)))
    assert not {unicodedata.category(char) for char in set("".join(shown))} & UNSAFE
    assert {cell_len(_fit(text, 9)) for text in shown if not text.isascii()} == {9}
