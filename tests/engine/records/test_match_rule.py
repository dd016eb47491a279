import pytest
from hypothesis import given
from hypothesis import strategies as st

from glitchprober.engine.records.probe import judge
from tests.reference import repeats

TEXT = st.text("aAß \né日\ufffd", max_size=6)


@given(st.sampled_from(["starts", "contains", "verbatim"]), TEXT.filter(str.strip), TEXT, TEXT)
def test_an_early_verdict_is_the_verdict_on_the_whole_reply(match, text, before, after):
    for reply in (before + after, before + text + after):
        data, final = reply.encode(), repeats(match, text, reply)
        assert judge(match, text, reply, complete=True) == final
        for cut in range(len(data)):
            assert judge(match, text, data[:cut].decode(errors="replace"), False) in (None, final)


def test_starts_fails_as_soon_as_the_reply_goes_astray():
    assert judge("starts", " apple", "AP", complete=False) is None
    assert judge("starts", " apple", "apx", complete=False) is False


def test_an_unfinished_character_decides_nothing():
    assert judge("starts", "日", "\ufffd", complete=False) is None
    assert judge("starts", "\ufffd", "\ufffd", complete=False) is None


@pytest.mark.parametrize("match", ["starts", "contains", "verbatim"])
def test_an_empty_text_never_counts_as_repeated(match):
    assert judge(match, "", "anything", complete=True) is False


@pytest.mark.parametrize(
    ("match", "reply", "early", "final"),
    [
        ("spelling", " C-a-t.", True, True),
        ("spelling", " c-a", None, False),
        ("spelling", " cat", False, False),
        ("length", " 3\n", True, True),
        ("length", " 3", None, True),
        ("length", " 31 or", False, False),
        ("length", " three", None, False),
    ],
)
def test_the_other_two_tasks(match, reply, early, final):
    assert [judge(match, " cat", reply, complete) for complete in (False, True)] == [early, final]
