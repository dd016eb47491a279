"""The user's own text for a repair, read as `check` reads it."""

from collections.abc import Iterator
from pathlib import Path

from glitchprober.engine.data.chat import ChatTemplate
from glitchprober.engine.data.files import files_in, read_file
from glitchprober.engine.data.passage import Unreadable, require_utf8
from glitchprober.engine.data.pieces import pieces
from glitchprober.engine.data.records import Records
from glitchprober.engine.errors import InputError
from glitchprober.engine.runs.folder import Run

MOST_CHARACTERS = 64 << 20


def read_keep_files(paths: list[Path], run: Run) -> list[str]:
    texts, size = [], 0
    for path in paths:
        has_text = False
        for text in _texts(str(path), ChatTemplate.of(run.tokenizer_folder)):
            size += len(text)
            if size > MOST_CHARACTERS:
                raise InputError("--keep takes up to 64 MiB of text. Give a sample of it.")
            has_text |= bool(text.strip())
            texts += pieces(text)
        if not has_text:
            raise InputError(f"There is no text in {path}.")
    return texts


def _texts(name: str, template: ChatTemplate | None) -> Iterator[str]:
    def refuse(error: OSError) -> None:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.")

    for file in files_in(name, refuse):
        try:
            for passage in read_file(file, None, Records([], template)):
                require_utf8(passage)
                yield passage.text[passage.start : passage.end]
        except Unreadable as error:
            line = f", line {error.line}" if error.line else ""
            raise InputError(f"Cannot read {file}{line}: {error}.") from error
