"""Loads a causal language model, after saying what it needs and checking that it fits."""

import gc
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from glitchprober.engine.errors import InputError
from glitchprober.engine.jobs.progress import Reporter, gigabytes
from glitchprober.engine.model import hardware
from glitchprober.engine.model.checkpoint_files import CheckpointFiles
from glitchprober.engine.model.download import download
from glitchprober.engine.model.files import Files, explained
from glitchprober.engine.model.forward import Forward
from glitchprober.engine.model.kernels.onednn import lay_out_weights
from glitchprober.engine.model.language_model import LanguageModel
from glitchprober.engine.model.source import Source
from glitchprober.engine.settings import DtypeName, Settings, parse_size
from glitchprober.engine.steps import Steps

# Room for the smallest useful batch, as a share of the weights and on top of them.
WORKING_SHARE, WORKING_BYTES = 0.05, 750_000_000


def fetch_model(
    source: Source, settings: Settings, reporter: Reporter
) -> Steps[Callable[[], LanguageModel]]:
    """Checks and downloads the model. What it returns loads the weights, in one long step."""
    devices = hardware.choose_devices(settings.device)
    hardware.set_limits(devices, parse_size(settings.max_memory) if settings.max_memory else None)
    with explained(source.name):
        if source.is_gguf:
            from glitchprober.engine.model.gguf.loading import GgufFiles

            files: Files = GgufFiles((yield from download(source, False, reporter)))
        else:
            files = CheckpointFiles(source, settings.trust_remote_code)
    parameters = files.skeleton.num_parameters()
    dtype = settings.dtype
    if dtype == "auto":
        dtype = hardware.choose_dtype(devices[0], parameters, files.stored_dtype)
    devices = _find_room(source, files, dtype, devices, reporter)
    yield

    path = yield from download(source.base, settings.trust_remote_code, reporter)
    reporter.stage("load")
    yield
    return partial(_load, source, files, path, settings, devices, dtype)


def _load(
    source: Source,
    files: Files,
    path: Path,
    settings: Settings,
    devices: list[torch.device],
    dtype: DtypeName,
) -> LanguageModel:
    with explained(source.name):
        tokenizer = files.tokenizer(path)
        # Eager attention is the one that applies soft caps and returns its patterns.
        options = {"attn_implementation": "eager", **_placement(devices)}
        module = files.module(path, getattr(torch, dtype), devices[0], options)
    if any(weight.is_meta for weight in module.parameters()):
        raise InputError(f"{source.name} does not fit on these cards. Free some of their memory.")
    module.eval().requires_grad_(False)
    non_finite_ids = replace_non_finite_rows(module)
    lay_out_weights(module)
    forward = Forward(module, settings.stock_kernels)
    gc.freeze()  # each sweep over the libraries' million objects would stall all threads for 0.5 s
    stored_dtype = files.stored_dtype or torch.float32
    adapter = None if source.base is source else Path(source.name)
    return LanguageModel(
        module, tokenizer, dtype, stored_dtype, path, adapter, forward, non_finite_ids, files.gguf
    )


def replace_non_finite_rows(module: Any) -> list[int]:
    """With the mean row, in memory only: one such output row would spoil every probability."""
    found: set[int] = set()
    for layer in (module.get_input_embeddings(), module.get_output_embeddings()):
        matrix = layer.weight
        flags = non_finite_rows(matrix)
        if flags.any():
            matrix[flags] = 0
            matrix[flags] = matrix.mean(0)
            found.update(flags.nonzero()[:, 0].tolist())
    return sorted(found)


def non_finite_rows(matrix: torch.Tensor) -> torch.Tensor:
    return ~(matrix.amin(1).isfinite() & matrix.amax(1).isfinite())


def _placement(devices: list[torch.device]) -> dict[str, Any]:
    if len(devices) == 1:
        return {"device_map": {"": devices[0]}}
    room = {device.index: hardware.free_memory(device) - WORKING_BYTES for device in devices}
    return {"device_map": "balanced", "max_memory": room}


def _find_room(
    source: Source,
    files: Files,
    dtype: DtypeName,
    devices: list[torch.device],
    reporter: Reporter,
) -> list[torch.device]:
    """The first of `devices` if the model fits there, else all of them."""
    parameters = files.skeleton.num_parameters()
    weights = parameters * (files.packed_bytes(devices[0]) or getattr(torch, dtype).itemsize)
    needed = int(weights * (1 + WORKING_SHARE)) + WORKING_BYTES
    if needed <= hardware.free_memory(devices[0]):
        devices = devices[:1]
    free = sum(map(hardware.free_memory, devices))
    place = (
        f"{len(devices)} cards have"
        if devices[1:]
        else f"{hardware.describe_device(devices[0])} has"
    )
    size = f"{parameters / 1e9:.1f}B" if parameters >= 1e9 else f"{parameters / 1e6:.3g}M"
    facts = (
        f"{source.name} has {size} parameters and needs about {gigabytes(needed)} in {dtype}; "
        f"{place} {gigabytes(free)} free."
    )
    if needed > free:
        halve = "--dtype bfloat16, " if dtype == "float32" else ""
        more = "a higher --max-memory, " if hardware.is_limited() else ""
        raise InputError(f"{facts} Use {more}{halve}another --device or a smaller model.")
    reporter.note(facts)
    return devices
