"""Which of the source's files go into a saved model."""

from fnmatch import fnmatch
from functools import partial
from pathlib import Path

from huggingface_hub import snapshot_download

from glitchprober.engine.errors import first_line
from glitchprober.engine.jobs.progress import Reporter
from glitchprober.engine.model.source import Source
from glitchprober.engine.steps import Steps, in_background, result_of

# Other copies of the weights, which would still hold the broken rows, and a trainer's state.
OTHER_WEIGHTS = (
    *("*.gguf", "*.h5", "*.msgpack", "*.onnx*", "*.ot", "*.tflite", "consolidated*"),
    *("checkpoint-*/*", "coreml/*", "metal/*", "onnx/*", "original/*", "optimizer.pt"),
)
PICKLED_WEIGHTS = ("pytorch_model*.bin*", "adapter_model.bin")
HIDDEN = (".*", "*/.*")
LISTED = 5


def files_to_keep(source: Source, folder: Path, reporter: Reporter) -> Steps[list[str]]:
    """Their paths within `folder`, after fetching those that loading had no need of."""
    unwanted = list(OTHER_WEIGHTS)
    if any(folder.glob("model*.safetensors*")) or any(folder.glob("adapter_model.safetensors")):
        unwanted += PICKLED_WEIGHTS
    if not source.is_local:
        yield from _fetch_the_rest(source, [*unwanted, *HIDDEN], reporter)
    paths = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    names = sorted(name for name in paths if not any(fnmatch(name, kind) for kind in HIDDEN))
    left_out = [name for name in names if any(fnmatch(name, kind) for kind in unwanted)]
    if left_out:
        tops = list(dict.fromkeys(name.partition("/")[0] for name in left_out))
        shown = ", ".join(tops[:LISTED]) + (" and more" if tops[LISTED:] else "")
        reporter.note(f"Other copies of the weights are not repaired, and are left out: {shown}.")
    return sorted(set(names).difference(left_out))


def _fetch_the_rest(source: Source, unwanted: list[str], reporter: Reporter) -> Steps[None]:
    """Such as the licence. Without a network, what the cache holds has to do."""
    fetch = partial(
        snapshot_download, source.name, revision=source.revision, ignore_patterns=unwanted
    )
    try:
        yield from result_of(in_background(fetch))
    except Exception as error:  # the hub's errors and its HTTP client's share no other class
        reporter.note(
            f"Only the cached files of {source.name} are copied ({first_line(error)}). "
            "Add its licence and any other files yourself."
        )
