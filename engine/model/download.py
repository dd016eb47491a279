"""Fetches a model's files into the Hugging Face cache, counting bytes as they arrive."""

import shutil
import threading
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import constants, hf_hub_download, model_info, try_to_load_from_cache
from tqdm import tqdm

from engine.errors import InputError, JobError, first_line
from engine.model.source import Source, hub_refusal, model_files
from engine.progress import Reporter, gigabytes
from engine.steps import Steps, in_background, result_of

# tqdm's default lock starts a helper process, which fails once an app has replaced stderr.
tqdm.set_lock(threading.RLock())


def download(source: Source, with_code: bool, reporter: Reporter) -> Steps[Path]:
    """The folder that holds the model, after fetching whatever it lacks."""
    if source.is_folder:
        return Path(source.name)
    fetch = partial(hf_hub_download, source.name, revision=source.revision)
    folder = Path(fetch("config.json")).parent
    missing = yield from result_of(in_background(lambda: _missing_files(source, with_code)))
    total, free = sum(missing.values()), shutil.disk_usage(folder).free
    if total > free:
        raise InputError(
            f"{source.name} needs {gigabytes(total)} of disk, and {constants.HF_HUB_CACHE} has "
            f"{gigabytes(free)} free. Make room, or set HF_HOME to a larger disk."
        )
    done = 0
    for name, size in missing.items():
        bars: list[_Counter] = []
        counter = type("Counter", (_Counter,), {"bars": bars})
        try:
            for _ in result_of(request := in_background(partial(fetch, name, tqdm_class=counter))):
                arrived = max((bar.arrived for bar in bars), default=0)
                reporter.stage("download", done + min(arrived, size), total)
                yield
            request.result()
        except Exception as error:
            raise JobError(
                f"The download of {name} broke off ({first_line(error)}). "
                "The same command carries on from the files that arrived."
            ) from error
        done += size
        reporter.stage("download", done, total)
    return folder


def _missing_files(source: Source, with_code: bool) -> dict[str, int]:
    """Sizes of the files that are not cached yet, by name."""
    try:
        # Unlike the file listing, this request does not retry for half a minute when offline.
        files = model_info(source.name, revision=source.revision, timeout=10).siblings or []
    except Exception:
        return {}  # no network: loading says so if the cached files are not enough
    try:
        return {
            name: hf_hub_download(
                source.name, name, revision=source.revision, dry_run=True
            ).file_size
            or 0
            for name in model_files([file.rfilename for file in files], with_code)
            if not isinstance(try_to_load_from_cache(source.name, name, None, source.revision), str)
        }
    except OSError as error:
        raise hub_refusal(source.name, error.__cause__ or error) from error


class _Counter(tqdm):  # type: ignore[type-arg]
    """A progress bar that draws nothing. One download may open several, for the same bytes."""

    bars: list["_Counter"]

    def __init__(self, *_: Any, initial: int = 0, **__: Any) -> None:
        super().__init__(disable=True)
        self.arrived = initial
        self.bars.append(self)

    def update(self, n: float | None = 1) -> None:
        self.arrived += int(n or 0)
