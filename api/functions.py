"""The commands, as functions. Each takes its command's options as keywords."""

import operator
import os
from collections.abc import Iterable, Mapping
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from glitchprober.engine.commands import doctor as doctor_command
from glitchprober.engine.commands import fix as fix_command
from glitchprober.engine.commands import in_memory
from glitchprober.engine.commands import scan as scan_command
from glitchprober.engine.commands.compare import add_drift
from glitchprober.engine.commands.doctor import DoctorReport
from glitchprober.engine.commands.fix_request import FixRequest
from glitchprober.engine.commands.run_lookup import find_run
from glitchprober.engine.data.check import Check
from glitchprober.engine.data.reading import Data
from glitchprober.engine.errors import InputError
from glitchprober.engine.jobs.job import Job
from glitchprober.engine.model.source import InMemory
from glitchprober.engine.records.allowing import as_allow_options
from glitchprober.engine.runs.comparison import Comparison
from glitchprober.engine.runs.folder import Run
from glitchprober.engine.runs.results import Results
from glitchprober.engine.runs.scorecards import Scorecard
from glitchprober.engine.settings import (
    DOCTOR_SETTINGS,
    EXECUTION_SETTINGS,
    CheckSettings,
    FixSettings,
    Format,
    TokenGroup,
    from_typed,
    make_settings,
)
from glitchprober.engine.steps import Steps
from glitchprober.results import CheckResult, CompareResult, ScanResult
from glitchprober.running import require_no_problems, run_job

if TYPE_CHECKING:
    from torch.nn import Module
    from transformers import PreTrainedTokenizerBase

Name: TypeAlias = str | os.PathLike[str]
Model: TypeAlias = "Name | Module"  # a Hugging Face name, a folder, or a model in memory
Scanned: TypeAlias = "Model | ScanResult"  # or a run's name or folder
Tokenizer: TypeAlias = "PreTrainedTokenizerBase | None"  # of a model in memory
Files: TypeAlias = Name | Iterable[Any]  # files and folders, or the records of a data set
Allowed: TypeAlias = int | str | Iterable[int | str]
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
        work = partial(fix_command.fix, find_run(given), request, execution)
    scorecard = run_job(work, progress).read_scorecard()
    assert scorecard is not None
    return scorecard


def doctor(
    model: Model,
    files: Files = (),
    *,
    tokenizer: Tokenizer = None,
    allow: Allowed = (),
    field: str | Iterable[str] = (),
    format: Format | None = None,
    progress: bool = True,
    **options: object,
) -> DoctorReport:
    """The findings about a model and its training data, without a whole scan. It raises if
    anything could not be read or judged."""
    _require_among(options, DOCTOR_SETTINGS)
    settings, given = make_settings(_as_typed(options)), _given(model, tokenizer)
    examine = partial(
        doctor_command.doctor, _data(files, field, format), as_allow_options(allow), settings
    )

    def work(job: Job) -> Steps[DoctorReport]:
        if isinstance(given, InMemory):
            return in_memory.with_model(given, settings, partial(examine, job), job)
        return examine(job, given)

    report = run_job(work, progress)
    require_no_problems(report.problems)
    return report


def check(
    model: Scanned,
    files: Files,
    *,
    tokenizer: Tokenizer = None,
    tokens: TokenGroup = "broken",
    allow: Allowed = (),
    field: str | Iterable[str] = (),
    format: Format | None = None,
    allow_partial: bool = False,
    progress: bool = True,
) -> CheckResult:
    """Finds a scanned model's broken tokens in data. It raises if any could not be read."""
    from_typed(CheckSettings, {"tokens": tokens})
    data = _data(files, field, format)
    run, _ = _run_of(model, tokenizer, progress)
    search = Check(Results(run), tokens, allow_partial, as_allow_options(allow))
    hits = [hit for batch in search.hits(data) for hit in batch]
    require_no_problems(search.problems)
    return CheckResult(hits, search.counts, search.files, search.unchecked.total())


def compare(
    first: Scanned,
    second: Scanned,
    *,
    tokenizer: Tokenizer = None,
    tokens: TokenGroup = "broken",
    allow: Allowed = (),
    allow_partial: bool = False,
    runs_only: bool = False,
    progress: bool = True,
    **options: object,
) -> CompareResult:
    """What went bad between two scanned models, and what got well."""
    from_typed(CheckSettings, {"tokens": tokens})
    _require_among(options, EXECUTION_SETTINGS)
    runs, given = zip(*(_run_of(m, tokenizer, progress) for m in (first, second)), strict=True)
    comparison = Comparison(
        Results(runs[0]), Results(runs[1]), as_allow_options(allow), allow_partial
    )
    if not runs_only:
        run_job(partial(add_drift, comparison, _as_typed(options), (given[0], given[1])), progress)
    return CompareResult.of(comparison, tokens)


def _require_among(options: Iterable[str], known: set[str]) -> None:
    if unknown := sorted(set(options) - known):
        raise InputError(f"There is no option {unknown[0]} here.")


def _given(model: Model, tokenizer: Tokenizer) -> str | InMemory:
    if isinstance(model, str | os.PathLike):
        if tokenizer is not None:
            raise InputError("A tokenizer goes with a model in memory. A name brings its own.")
        return os.fspath(model)
    if tokenizer is None:
        raise InputError("A model in memory needs its tokenizer: add tokenizer=.")
    return InMemory(model, tokenizer)


def _run_of(model: Scanned, tokenizer: Tokenizer, progress: bool) -> tuple[Run, InMemory | None]:
    if isinstance(model, ScanResult):
        return Run(model.run), model._in_memory()
    if isinstance(model, str | os.PathLike):
        return find_run(os.fspath(model)), None
    given = _given(model, tokenizer)
    assert isinstance(given, InMemory)
    return run_job(partial(in_memory.find_run, given), progress), given


def _data(files: Files, field: str | Iterable[str], format: Format | None) -> Data:
    from_typed(CheckSettings, {"format": format})
    if isinstance(files, str | os.PathLike):
        files = [files]
    if isinstance(files, list | tuple) and all(isinstance(f, str | os.PathLike) for f in files):
        return Data(_names(files), _names(field), format)
    if isinstance(files, Mapping):  # a DatasetDict
        return Data(fields=_names(field), records=chain.from_iterable(files.values()))
    records = iter(files)
    first = list(islice(records, 1))
    if first and isinstance(first[0], str | os.PathLike):  # such as a glob's
        return Data(_names([*first, *records]), _names(field), format)
    return Data(fields=_names(field), records=chain(first, records))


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
