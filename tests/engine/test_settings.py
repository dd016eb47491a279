from hypothesis import given
from hypothesis import strategies as st

from glitchprober.engine.settings import Settings, expand_ranges


@given(st.lists(st.tuples(st.integers(0, 60), st.integers(0, 20)), min_size=1))
def test_ranges_include_both_ends_in_any_order(spans):
    text = ", ".join(f"{start}-{start + more}" if more else str(start) for start, more in spans)
    expected = sorted({n for start, more in spans for n in range(start, start + more + 1)})
    assert expand_ranges(Settings(ids=text).ids, 100, "ids") == expected


def test_the_same_tokens_typed_differently_are_the_same_settings():
    assert Settings(ids="5, 1-4,3") == Settings(ids="1-5")


def test_the_defaults_are_the_papers():
    s = Settings()
    assert (s.sample_rate, s.components, s.svm_c, s.svm_degree) == (0.1, 75, 1, 3)
