"""The user's own text for a repair, read as `check` reads it."""

from pathlib import Path

from glitchprober.engine.data.passage import Passage, TokenIds
from glitchprober.engine.data.pieces import pieces
from glitchprober.engine.data.reading import Data, Reader
from glitchprober.engine.errors import InputError
from glitchprober.engine.runs.folder import Run

MOST_CHARACTERS = 64 << 20


def read_keep_files(paths: list[Path], run: Run) -> list[str]:
    if not paths:
        return []
    texts, size = [], 0
    reader = Reader(run.tokenizer_folder, run.vocabulary)
    for path in paths:
        has_text = False
        for _, item in reader.items(Data([str(path)])):
            if isinstance(item, TokenIds):
                known = [token for token in item.ids if 0 <= token < len(run.vocabulary)]
                text = reader.tokenizer.decode(known, skip_special_tokens=False)
            elif isinstance(item, Passage) and not item.is_key:
                text = item.text[item.start : item.end]
            else:
                continue
            size += len(text)
            if size > MOST_CHARACTERS:
                raise InputError("--keep takes up to 64 MiB of text. Give a sample of it.")
            has_text |= bool(text.strip())
            texts += pieces(text)
        if reader.problems:
            raise InputError(f"Cannot read what --keep names. {reader.problems[0]}")
        if not has_text:
            raise InputError(f"There is no text in {path}.")
    return texts
