"""Cuts long text into pieces."""

PIECE_CHARACTERS = 4_000


def pieces(text: str) -> list[str]:
    """Cut after a line or a word where there is one, so that a tokenizer can work in parallel."""
    cut, start = [], 0
    while start < len(text):
        end = start + PIECE_CHARACTERS
        if end < len(text):
            breaks = (text.rfind(mark, start + PIECE_CHARACTERS // 2, end) for mark in "\n ")
            end = next((place for place in breaks if place > 0), end)
        cut.append(text[start:end])
        start = end
    return cut
