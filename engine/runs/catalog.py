"""Where runs live, what they are called, and which one a user means."""

import hashlib
import os
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import orjson
from platformdirs import user_data_path

from glitchprober.engine.errors import InputError
from glitchprober.engine.jobs.progress import Progress, State
from glitchprober.engine.records.vocabulary import Verdict
from glitchprober.engine.runs.folder import Run, chunk, unpack
from glitchprober.engine.settings import OLLAMA, RESUME_SETTINGS, Settings
from glitchprober.profiles.probe import ProbeSpec
from glitchprober.profiles.reading import typed_path


@dataclass(frozen=True)
class Overview:
    run: Run
    state: State
    counts: dict[str, int]


def runs_folder() -> Path:
    home = os.environ.get("GLITCHPROBER_HOME") or user_data_path("glitchprober", appauthor=False)
    return typed_path(home).absolute() / "runs"


def run_for(model: str, revision: str, settings: Settings, probe: ProbeSpec, fresh: bool) -> Run:
    """The latest run of exactly this scan; or a new one, if there is none or `fresh` is set."""
    identity = [
        model,
        revision,
        settings.model_dump(exclude={"probe", *RESUME_SETTINGS}, exclude_defaults=True),
        probe.model_dump(exclude={"description"}, exclude_defaults=True),
    ]
    digest = hashlib.sha256(orjson.dumps(identity, option=orjson.OPT_SORT_KEYS)).hexdigest()
    label = re.sub(r"[^A-Za-z0-9._]+", "-", f"{Path(model).name[:48]}-{probe.name[:24]}")
    stem = f"{label.lstrip('.-')}-{digest[:10]}"
    paths = runs_folder().glob(f"{stem}*")
    suffixes = (re.fullmatch(r"(?:-([0-9]+))?", p.name.removeprefix(stem)) for p in paths)
    latest = max((int(match[1] or 1) for match in suffixes if match), default=0)
    number = latest + 1 if fresh else latest
    return Run(runs_folder() / (f"{stem}-{number}" if number > 1 else stem))


def run_with_checks(key: str, new: Run) -> Run | None:
    """One whose checks the new run may take over."""
    label = new.name.rpartition("-")[0]
    for run in map(Run, runs_folder().glob(f"{label}-*")):
        with suppress(InputError):  # a damaged one
            if run.exists() and run.manifest.checks_key == key and len(run.vocabulary):
                return run
    return None


def all_runs() -> tuple[list[Run], list[str]]:
    """The readable runs, newest first, and what is wrong with each of the others."""
    dated, complaints = [], []
    for run in filter(Run.exists, map(Run, runs_folder().glob("*"))):
        try:
            dated.append((run.manifest.created, run))
        except InputError as error:
            complaints.append(str(error))
    return [run for _, run in sorted(dated, key=lambda pair: -pair[0])], complaints


def named_run(text: str) -> Run | None:
    """The run with this folder or name."""
    if not text:
        return None
    candidates = (Run(_absolute(text)), Run(runs_folder() / text))
    return next(filter(Run.exists, candidates), None)


def runs_of(model: str) -> list[Run]:
    """Newest first. The last part of a model's name will do, where it is unambiguous."""
    runs, folder = all_runs()[0], _absolute(model)
    names = {run.manifest.model for run in runs}
    as_file = typed_path(model).absolute().parent.resolve() / Path(model).name  # perhaps a link
    if model and folder.is_dir():  # as for `scan`, a folder comes before a name
        inside = {name for name in names if Path(name).parent == folder and name.endswith(".gguf")}
        meant = names.intersection([str(folder)]) or inside
    else:
        meant = names.intersection([model, str(folder), str(as_file)])
        meant = meant or names.intersection([OLLAMA + model, f"{OLLAMA}{model}:latest"])
        meant = meant or {name for name in names if Path(name).name == model}
    if len(meant) > 1:
        raise InputError(f"'{model}' could be any of these: {', '.join(sorted(meant))}")
    return [run for run in runs if run.manifest.model in meant]


def best_first(runs: list[Run]) -> list[Run]:
    """Finished before unfinished, then whole before partial, then the default scan first."""

    def rank(run: Run) -> tuple[bool, ...]:
        settings, default = run.manifest.settings, Settings()
        return (
            len(runs) > 1 and not scan_is_complete(run),
            not _is_whole_scan(run),
            settings.ids is not None and not _is_whole_scan(run),  # such as `doctor` makes
            settings.server is not None,
            settings.probe != default.probe,
            settings.dtype != default.dtype,
        )

    return sorted(runs, key=rank)


def _is_whole_scan(run: Run) -> bool:
    manifest = run.manifest
    planned = sum(len(block.ids) for block in manifest.blocks if block.stage != "suspects")
    return planned + manifest.untestable == manifest.rows and manifest.settings.strategy != "paper"


def overview(run: Run) -> Overview:
    manifest = run.manifest
    progress = run.read_progress()  # before the chunks, so that "finished" covers them all
    counts = np.zeros(len(Verdict), dtype=np.int64)
    complete = True
    for block in range(len(manifest.blocks)):
        if labels := run.read(chunk("labels", block), "verdicts"):
            counts += np.bincount(labels["verdicts"], minlength=len(Verdict))
        else:
            complete = False
    counts[Verdict.untestable] = manifest.untestable
    counts[Verdict.unchecked] = manifest.rows - counts.sum()
    return Overview(run, state_of(run, progress, complete), named_counts(counts))


def state_of(run: Run, progress: Progress | None, labelled: bool) -> State:
    """`labelled` says whether every block's labels could be read after `progress` was."""
    reported = progress.state if progress else None
    if reported != "finished" and run.is_locked():
        return "running"
    if labelled and is_scored(run) and not run.pending_fix.exists():
        return "finished"
    return "failed" if reported == "failed" else "interrupted"


def scan_is_complete(run: Run) -> bool:
    blocks = range(len(run.manifest.blocks))
    return all(run.read(chunk("labels", block)) for block in blocks) and is_scored(run)


def is_scored(run: Run) -> bool:
    if not run.manifest.hook_points:
        return True
    if not (classifier := run.read("classifier", "about")):
        return False
    blocks = (i for i, block in enumerate(run.manifest.blocks) if block.stage != "suspects")
    return not unpack(classifier["about"])["feature_sets"] or all(
        run.read(chunk("scores", block)) for block in blocks
    )


def named_counts(counts: np.ndarray) -> dict[str, int]:
    return {verdict.name: int(counts[verdict]) for verdict in Verdict}


def delete_run(run: Run) -> None:
    if not (lock := run.try_lock()):
        raise InputError(f"{run.name} is running. First: glitchprober stop {run.name}")
    (run.path / "manifest.json").unlink()  # first, so that a break leaves no half of a run
    lock.release()
    shutil.rmtree(run.path)


def _absolute(text: str) -> Path:
    return typed_path(text).resolve()
