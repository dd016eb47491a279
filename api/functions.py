"""The commands, as functions. Each takes its command's options as keywords."""

import operator
import os
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from glitchprober.engine.commands import fix as fix_command
from glitchprober.engine.commands import in_memory
from glitchprober.engine.commands import scan as scan_command
from glitchprober.engine.commands.fix_request import FixRequest
from glitchprober.engine.data.search import Check
from glitchprober.engine.errors import InputError
from glitchprober.engine.model.source import InMemory
from glitchprober.engine.runs import catalog
from glitchprober.engine.runs.comparison import Comparison, Pair
from glitchprober.engine.runs.folder import Run
from glitchprober.engine.runs.results import Results
from glitchprober.engine.runs.scorecards import Scorecard
from glitchprober.engine.settings import (
    EXECUTION_SETTINGS,
    CheckSettings,
    FixSettings,
    Format,
    TokenGroup,
    from_typed,
    make_settings,
)
from glitchprober.gp_tui.text.data import comparison_notes
from glitchprober.results import CheckResult, CompareResult, ScanResult, Token
from glitchprober.running import run_job

if TYPE_CHECKING:
    from torch.nn import Module
    from transformers import PreTrainedTokenizerBase

Name: TypeAlias = str | os.PathLike[str]
Model: TypeAlias = "Name | Module"  # a Hugging Face name, a folder, or a model in memory
Scanned: TypeAlias = "Model | ScanResult"  # or a run's name or folder
Tokenizer: TypeAlias = "PreTrainedTokenizerBase | None"  # of a model in memory
Ids: TypeAlias = Iterable[int] | str | None


def scan(
    model: Model,
    tokenizer: Tokenizer = None,
    *,
    ids: Ids = None,
    fresh: bool = False,
    progress: bool = True,
    **options: object,
) -> ScanResult:
    """Tests a model's tokens. The same call again resumes that scan, or finds it finished."""
    settings = make_settings(_as_typed(options | {"ids": ids}))
    given = _given(model, tokenizer)
    if isinstance(given, InMemory):
        return ScanResult(run_job(partial(in_memory.scan, given, settings, fresh), progress), given)
    return ScanResult(run_job(partial(scan_command.scan, given, settings, fresh), progress))


def fix(
    model: Scanned,
    tokenizer: Tokenizer = None,
    *,
    ids: Ids = None,
    tokens: TokenGroup = "broken",
    keep: Name | Iterable[Name] = (),
    save: Name | None = None,
    from_: Name | None = None,
    as_: Mapping[int, str] | None = None,
    fresh: bool = False,
    progress: bool = True,
    **options: object,
) -> Scorecard:
    """Repairs the broken tokens. A model in memory gets the new rows, and is scanned first if
    its present weights have not been."""
    typed = _as_typed(options | {"ids": ids, "tokens": tokens})
    execution = {name: typed.pop(name) for name in EXECUTION_SETTINGS.intersection(typed)}
    request = FixRequest(
        settings=from_typed(FixSettings, typed),
        keep=[Path(name) for name in _names(keep)],
        save=None if save is None else Path(save),
        reference=None if from_ is None else os.fspath(from_),
        meanings=[f"{token}={text}" for token, text in (as_ or {}).items()],
        fresh=fresh,
    )
    run = Run(model.run) if isinstance(model, ScanResult) else None
    if isinstance(model, ScanResult):
        given = model._in_memory() or str(model.run)
    else:
        given = _given(model, tokenizer)
    if isinstance(given, InMemory):
        work = partial(in_memory.fix, given, run, request, execution)
    else:
        work = partial(fix_command.fix, catalog.find_run(given), request, execution)
    scorecard = run_job(work, progress).read_scorecard()
    assert scorecard is not None
    return scorecard


def check(
    model: Scanned,
    files: Name | Iterable[Name],
    *,
    tokenizer: Tokenizer = None,
    tokens: TokenGroup = "broken",
    field: str | Iterable[str] = (),
    format: Format | None = None,
    allow_partial: bool = False,
    progress: bool = True,
) -> CheckResult:
    """Finds a scanned model's broken tokens in files. It raises if any could not be read."""
    from_typed(CheckSettings, {"tokens": tokens, "format": format})
    search = Check(Results(_run_of(model, tokenizer, progress)), tokens, allow_partial)
    hits = [hit for batch in search.hits(_names(files), _names(field), format) for hit in batch]
    if search.problems:
        raise InputError("\n".join(search.problems))
    return CheckResult(hits, search.counts, search.files)


def compare(
    first: Scanned,
    second: Scanned,
    *,
    tokenizer: Tokenizer = None,
    tokens: TokenGroup = "broken",
    progress: bool = True,
) -> CompareResult:
    """Which tokens went bad between two scanned models, and which got well."""
    from_typed(CheckSettings, {"tokens": tokens})
    runs = [_run_of(model, tokenizer, progress) for model in (first, second)]
    comparison = Comparison(*map(Results, runs))
    changes = comparison.changes[tokens]
    by_id = {token.id: token for token in ScanResult(runs[1]).tokens("all")}

    def in_second(pairs: list[Pair]) -> list[Token]:
        return [by_id[token] for _, token in pairs]

    return CompareResult(
        new=in_second(changes.new),
        gone=in_second(changes.gone),
        unchanged=in_second(changes.unchanged),
        near_ties=in_second(changes.near_ties),
        only_second=[by_id[token] for token in changes.only_second],
        compared=comparison.compared,
        notes=comparison_notes(comparison),
    )


def _given(model: Model, tokenizer: Tokenizer) -> str | InMemory:
    if isinstance(model, str | os.PathLike):
        if tokenizer is not None:
            raise InputError("A tokenizer goes with a model in memory. A name brings its own.")
        return os.fspath(model)
    if tokenizer is None:
        raise InputError("A model in memory needs its tokenizer: add tokenizer=.")
    return InMemory(model, tokenizer)


def _run_of(model: Scanned, tokenizer: Tokenizer, progress: bool) -> Run:
    if isinstance(model, ScanResult):
        return Run(model.run)
    if isinstance(model, str | os.PathLike):
        return catalog.find_run(os.fspath(model))
    given = _given(model, tokenizer)
    assert isinstance(given, InMemory)
    return run_job(partial(in_memory.find_run, given), progress)


def _names(names: Name | Iterable[Name]) -> list[str]:
    if isinstance(names, str | os.PathLike):
        return [os.fspath(names)]
    return [os.fspath(name) for name in names]


def _as_typed(options: Mapping[str, Any]) -> dict[str, object]:
    """As the command line has them: lists and paths become text, and None is left out."""
    typed: dict[str, object] = {}
    for name, value in options.items():
        if isinstance(value, os.PathLike):
            typed[name] = os.fspath(value)
        elif name in ("device", "dtype") and value is not None:  # perhaps torch's own objects
            typed[name] = str(value).removeprefix("torch.")
        elif isinstance(value, Iterable) and not isinstance(value, str):
            parts = [part if isinstance(part, str) else operator.index(part) for part in value]
            typed[name] = ",".join(map(str, parts))
        elif value is not None:
            typed[name] = value
    return typed
