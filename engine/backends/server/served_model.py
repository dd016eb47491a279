"""MODEL's tokenizer and configs, without its weights."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import orjson
from transformers import GenerationConfig, PreTrainedTokenizerBase

from glitchprober.engine.errors import InputError
from glitchprober.engine.jobs.progress import Reporter
from glitchprober.engine.model.checkpoint_files import load_tokenizer
from glitchprober.engine.model.download import download
from glitchprober.engine.model.files import explained
from glitchprober.engine.model.markers import Markers, id_list, read_markers
from glitchprober.engine.model.source import is_at_hand, local_model, resolve
from glitchprober.engine.model.weight_files import read_json
from glitchprober.engine.steps import Steps
from glitchprober.profiles.reading import typed_path

USUAL_CONTEXT = 4096


@dataclass(frozen=True)
class ServedModel:
    name: str
    tokenizer: PreTrainedTokenizerBase
    stop_ids: list[int]
    rows: int
    context_length: int = USUAL_CONTEXT

    @cached_property
    def markers(self) -> Markers:
        return read_markers(self.tokenizer, GenerationConfig(eos_token_id=self.stop_ids))

    def revision(self, card: object) -> str:
        """`card` is what the server says of its model."""
        facts = [card, self.tokenizer.get_vocab(), self.tokenizer.chat_template, self.stop_ids]
        return hashlib.sha256(orjson.dumps(facts, option=orjson.OPT_SORT_KEYS)).hexdigest()[:32]


def read_served_model(name: str, trust_code: bool, reporter: Reporter) -> Steps[ServedModel]:
    name, path = yield from _find(name, trust_code, reporter)
    with explained(name):
        if not path.is_dir():
            from glitchprober.engine.model.gguf.file import GgufFile
            from glitchprober.engine.model.gguf.tokenizer import read_tokenizer, stop_ids

            file = GgufFile(path)
            tokenizer = read_tokenizer(file)
            return ServedModel(name, tokenizer, stop_ids(file), len(tokenizer))
        tokenizer = load_tokenizer(name, path, trust_code)
        # As JSON, since transformers may not know what the server runs.
        config, generation = (_read(path / f"{n}config.json") for n in ("", "generation_"))
        config |= config.get("text_config") or {}
        stated = generation.get("eos_token_id", config.get("eos_token_id"))
        stops = id_list(stated) or id_list(tokenizer.eos_token_id)
        return ServedModel(name, tokenizer, stops, config.get("vocab_size") or len(tokenizer))


def _find(name: str, trust_code: bool, reporter: Reporter) -> Steps[tuple[str, Path]]:
    path = typed_path(name.strip())
    if name.strip() and path.exists():
        has_tokenizer = path.is_dir() and any(path.glob("tokenizer*"))
        path = path.resolve() if has_tokenizer else local_model(path)
        return str(path), path
    source = yield from resolve(name)
    if source.is_gguf and not is_at_hand(source):
        raise InputError(
            f"{source.name} would have to be downloaded for its tokenizer. With --server, name the "
            "model that it was made from."
        )
    return source.name, (yield from download(source, trust_code, reporter, with_weights=False))


def _read(path: Path) -> dict[str, Any]:
    return dict(read_json(path)) if path.is_file() else {}
