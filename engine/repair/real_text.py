"""Real text in which `split` finds contexts, and other real text on which a repair is scored.

Every Python installation has both kinds: the standard library's source is the code, and the
language reference that `help()` shows is the prose. Libraries that we depend on add newer styles.
"""

import sysconfig
import zlib
from importlib.util import find_spec
from pathlib import Path
from pydoc_data.topics import topics
from typing import Literal

from glitchprober.engine.data.pieces import pieces

Purpose = Literal["contexts", "score"]

# From each module, so that many authors and subjects are in the mix.
MODULE_CHARACTERS = 24_000
PACKAGES = (
    *("asyncio", "collections", "concurrent", "ctypes", "email", "html", "http", "importlib"),
    *("json", "logging", "multiprocessing", "re", "tomllib", "unittest", "urllib", "xml", "xmlrpc"),
)
LIBRARIES = ("huggingface_hub", "numpy", "rich", "sklearn", "transformers")
LIBRARY_MODULES, LIBRARY_CHARACTERS = 100, 8_000  # of each


def real_texts(purpose: Purpose) -> dict[str, list[str]]:
    """Pieces of prose and of code. The two purposes share no module and no paragraph."""

    def is_for_purpose(key: str) -> bool:
        return zlib.crc32(key.encode()) % 2 == (purpose == "score")

    paragraphs = dict.fromkeys(
        " ".join(paragraph.split()) for text in topics.values() for paragraph in text.split("\n\n")
    )
    prose = "\n\n".join(p for p in paragraphs if len(p) > 150 and is_for_purpose(p))
    library = Path(sysconfig.get_path("stdlib"))
    modules = [module for module in sorted(library.glob("*.py")) if is_for_purpose(module.name)]
    if purpose == "score":
        return {"prose": pieces(prose), "code": _endings(modules, MODULE_CHARACTERS)}
    # A rare token's uses turn up only in much text.
    modules += sorted(module for name in PACKAGES for module in (library / name).rglob("*.py"))
    newer = [module for name in LIBRARIES for module in _some_modules(name)]
    return {
        "prose": pieces(prose),
        "code": _endings(modules, MODULE_CHARACTERS),
        "libraries": _endings(newer, LIBRARY_CHARACTERS),
    }


def _some_modules(package: str) -> list[Path]:
    spec = find_spec(package)
    assert spec and spec.origin
    modules = sorted(Path(spec.origin).parent.rglob("*.py"))
    return modules[:: -(-len(modules) // LIBRARY_MODULES)]


def _endings(modules: list[Path], characters: int) -> list[str]:
    texts = (module.read_text("utf-8", "replace") for module in modules)
    return [piece for text in texts for piece in pieces(text[-characters:])]
