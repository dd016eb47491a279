"""Fetches a model's files into the Hugging Face cache, counting bytes as they arrive."""

import io
import re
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
from glitchprober.engine.model.file_names import model_files
from glitchprober.engine.model.gguf.names import parts_of
from glitchprober.engine.model.hub import TIMEOUT_SECONDS, hub_refusal
from glitchprober.engine.model.source import Source, is_at_hand
from glitchprober.engine.steps import Steps, in_background, result_of

# tqdm's default lock starts a helper process, which fails once an app has replaced stderr.
tqdm.set_lock(threading.RLock())


def download(
    source: Source, with_code: bool, reporter: Reporter, with_weights: bool = True
) -> Steps[Path]:
    """The model's folder or its GGUF file, after fetching whatever it lacks."""
    try:
        if source.is_on_hub:
            listing = in_background(partial(_missing_files, source, with_code, with_weights))
            yield from _fetch(source, (yield from result_of(listing)), reporter)
    except InputError:
        raise
    except Exception as error:
        if isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403, 429):
            raise hub_refusal(source.name, error) from error
        raise JobError(
            f"The download of {source.name} broke off ({first_line(error)}). "
            "The same command carries on from the files that arrived."
        ) from error
    if source.is_gguf:
        return source.gguf_path
    if source.is_local:
        return Path(source.name)
    return Path(hf_hub_download(source.name, "config.json", revision=source.revision)).parent


def _fetch(source: Source, missing: dict[str, int], reporter: Reporter) -> Steps[None]:
    if not missing:
        return
    repository, commit, _ = source.on_hub
    bars: list[tqdm[Any]] = []
    fetch = partial(
        snapshot_download,
        repository,
        revision=commit,
        allow_patterns=list(missing),
        tqdm_class=_silent_bars(bars),
    )
    cache = Path(constants.HF_HUB_CACHE)
    cache.mkdir(parents=True, exist_ok=True)
    total, free = sum(missing.values()), shutil.disk_usage(cache).free
    if total > free:
        raise InputError(
            f"{source.name} needs {gigabytes(total)} of disk, and {cache} has "
            f"{gigabytes(free)} free. Make room, or set HF_HOME to a larger disk."
        )
    for _ in result_of(in_background(fetch)):
        arrived = max((int(bar.n) for bar in bars if bar.unit == "B"), default=0)
        reporter.stage("download", min(arrived, total), total)
        yield
    reporter.stage("download", total, total)


def _missing_files(source: Source, with_code: bool, with_weights: bool) -> dict[str, int]:
    """Sizes of the files that are not cached yet, by name."""
    repository, commit, gguf = source.on_hub
    try:
        # Unlike `snapshot_download`, this request does not retry for half a minute when offline.
        info = model_info(repository, revision=commit, timeout=TIMEOUT_SECONDS, files_metadata=True)
    except Exception as error:
        if is_at_hand(source) or not with_weights:
            return {}
        raise hub_refusal(source.name, error) from error
    sizes = {file.rfilename: file.size or 0 for file in info.siblings or []}
    fetch = partial(hf_hub_download, repository, revision=commit)
    names = parts_of(gguf) if gguf else model_files(list(sizes), with_code, fetch)
    if not with_weights:
        names = [name for name in names if not re.search(r"\.(safetensors|bin|gguf)", name)]
    return {
        name: sizes.get(name, 0)
        for name in names
        if not isinstance(try_to_load_from_cache(repository, name, None, commit), str)
    }


def _silent_bars(opened: "list[tqdm[Any]]") -> Any:
    """A class of progress bars that count, draw nothing, and add themselves to `opened`."""

    class SilentBar(tqdm):  # type: ignore[type-arg]
        def __init__(self, *arguments: Any, **options: Any) -> None:
            options.update(file=io.StringIO(), disable=False)
            super().__init__(*arguments, **options)
            opened.append(self)

    return SilentBar
