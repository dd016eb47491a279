"""Finds the files that the user names, and opens each through its compression."""

import bz2
import gzip
import io
import lzma
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from glitchprober.engine.data.passage import Unreadable
from glitchprober.engine.errors import first_line
from glitchprober.profiles.reading import typed_path

START_BYTES = 4096
# By how a file begins. What these hold is not the data itself.
REFUSED = {
    rb"(\xef\xbb\xbf)?version https://git-lfs": "a Git LFS pointer. Fetch the data: git lfs pull",
    rb"/annex/objects/": "a git-annex pointer. Fetch the data: git annex get",
    rb"PK\x03\x04": "a zip archive or a workbook. Unpack it, or save the sheet as CSV",
    rb"\xd0\xcf\x11\xe0": "an Office document. Save it as CSV or as text",
    rb"(?s).{257}ustar(\x0000|  \x00)": "a tar archive. Unpack it",
    rb"%PDF-": "a PDF file. Extract its text",
}


def files_in(name: str, complain: Callable[[str, str], None]) -> Iterator[str]:
    """The file itself, or a folder's files in order, without hidden ones. `complain` gets a
    path and why it is left out."""
    if name == "-" or not (path := typed_path(name)).is_dir():
        yield name
        return

    def cannot_list(error: OSError) -> None:
        complain(error.filename, str(error.strerror))

    seen = set()
    for folder, folders, files in os.walk(path, onerror=cannot_list, followlinks=True):
        seen.add(Path(folder).resolve())
        folders[:] = sorted(
            f for f in folders if f[0] != "." and Path(folder, f).resolve() not in seen
        )
        for file in (Path(folder, name) for name in _data_files(files)):
            if file.exists() and not file.is_file():  # reading it might never end
                complain(str(file), "not a regular file")
            else:
                yield str(file)


def _data_files(names: list[str]) -> list[str]:
    """`save_to_disk` puts its own records beside the data, and `map` its caches."""
    own = {"dataset_dict.json"}
    if {"state.json", "dataset_info.json"}.issubset(names):
        own |= {"state.json", "dataset_info.json"}
        own |= {name for name in names if re.fullmatch(r"cache-.*\.arrow", name)}
    return sorted(name for name in names if name[0] != "." and name not in own)


def shown_name(name: str) -> str:
    """A file's name may be in any encoding."""
    return os.fsencode(name).decode(errors="backslashreplace")


@contextmanager
def opened(name: str) -> Iterator[io.BufferedReader]:
    """The file's bytes, decompressed. A fault while they are read becomes `Unreadable`."""
    try:
        with ExitStack() as stack:
            file: Any = sys.stdin.buffer
            if name != "-":
                file = stack.enter_context(typed_path(name).open("rb"))
            file = _decompressed(file)
            for pattern, what in REFUSED.items():
                if re.match(pattern, file.peek(START_BYTES)):
                    raise Unreadable(None, f"it is {what}")
            yield file
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise Unreadable(None, getattr(error, "strerror", None) or first_line(error)) from error


def _decompressed(file: Any) -> Any:
    start = file.peek(START_BYTES)
    stream: Any
    if start.startswith(b"\x1f\x8b"):
        stream = gzip.GzipFile(fileobj=file)
    elif re.match(rb"BZh[1-9]1AY&SY", start):
        stream = bz2.BZ2File(file)
    elif start.startswith(b"\xfd7zXZ\x00"):
        stream = lzma.LZMAFile(file)  # noqa: SIM115
    elif start.startswith((b"\x28\xb5\x2f\xfd", b"\x04\x22\x4d\x18")):
        import pyarrow

        stream = pyarrow.CompressedInputStream(file, "zstd" if start[0] == 0x28 else "lz4")
    else:
        return file
    return io.BufferedReader(stream)
