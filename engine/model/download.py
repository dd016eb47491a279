"""Fetches a model's files into the Hugging Face cache, counting bytes as they arrive."""

import io
import shutil
import threading
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import (
    constants,
    hf_hub_download,
    model_info,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.errors import HfHubHTTPError
from tqdm import tqdm

from glitchprober.engine.errors import InputError, JobError, first_line
from glitchprober.engine.jobs.progress import Reporter, gigabytes
from glitchprober.engine.model.source import Source, hub_refusal, model_files
from glitchprober.engine.steps import Steps, in_background, result_of

# tqdm's default lock starts a helper process, which fails once an app has replaced stderr.
tqdm.set_lock(threading.RLock())


def download(source: Source, with_code: bool, reporter: Reporter) -> Steps[Path]:
    """The folder that holds the model, after fetching whatever it lacks."""
    if source.is_folder:
        return Path(source.name)
    folder = Path(hf_hub_download(source.name, "config.json", revision=source.revision)).parent
    missing = yield from result_of(in_background(lambda: _missing_files(source, with_code)))
    if not missing:
        return folder
    bars: list[tqdm[Any]] = []
    fetch = partial(
        snapshot_download,
        source.name,
        revision=source.revision,
        allow_patterns=list(missing),
        tqdm_class=_silent_bars(bars),
    )
    total, free = sum(missing.values()), shutil.disk_usage(folder).free
    if total > free:
        raise InputError(
            f"{source.name} needs {gigabytes(total)} of disk, and {constants.HF_HUB_CACHE} has "
            f"{gigabytes(free)} free. Make room, or set HF_HOME to a larger disk."
        )
    try:
        for _ in result_of(in_background(fetch)):
            arrived = max((int(bar.n) for bar in bars if bar.unit == "B"), default=0)
            reporter.stage("download", min(arrived, total), total)
            yield
    except Exception as error:
        if isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403):
            raise hub_refusal(source.name, error) from error
        raise JobError(
            f"The download of {source.name} broke off ({first_line(error)}). "
            "The same command carries on from the files that arrived."
        ) from error
    reporter.stage("download", total, total)
    return folder


def _missing_files(source: Source, with_code: bool) -> dict[str, int]:
    """Sizes of the files that are not cached yet, by name."""
    try:
        # Unlike `snapshot_download`, this request does not retry for half a minute when offline.
        info = model_info(source.name, revision=source.revision, timeout=10, files_metadata=True)
    except Exception:
        return {}  # no network: loading says so if the cached files are not enough
    sizes = {file.rfilename: file.size or 0 for file in info.siblings or []}
    fetch = partial(hf_hub_download, source.name, revision=source.revision)
    return {
        name: sizes[name]
        for name in model_files(list(sizes), with_code, fetch)
        if not isinstance(try_to_load_from_cache(source.name, name, None, source.revision), str)
    }


def _silent_bars(opened: "list[tqdm[Any]]") -> Any:
    """A class of progress bars that count, draw nothing, and add themselves to `opened`."""

    class SilentBar(tqdm):  # type: ignore[type-arg]
        def __init__(self, *arguments: Any, **options: Any) -> None:
            options.update(file=io.StringIO(), disable=False)
            super().__init__(*arguments, **options)
            opened.append(self)

    return SilentBar
