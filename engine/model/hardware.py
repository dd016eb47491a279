"""Chooses the device and dtype, and measures memory."""

import math
import os
from pathlib import Path

import psutil
import torch

from glitchprober.engine.errors import InputError
from glitchprober.engine.settings import DtypeName

# Below this many parameters float32 is cheap, and small models lose most in half precision.
SMALL_MODEL = 1_000_000_000
CUDA_CONTEXT_BYTES = 800_000_000  # about what the driver takes beside torch's allocations

_memory_limit: int | None = None  # like torch's own cap, it holds for the whole process


def set_limits(devices: list[torch.device], memory: int | None) -> None:
    """Keeps to `memory` bytes on each device, and to the cores that this process may use."""
    global _memory_limit
    was_limited, _memory_limit = _memory_limit is not None, memory
    for device in devices if was_limited or memory is not None else ():
        if device.type == "cuda":
            total = torch.cuda.get_device_properties(device).total_memory
            allowed = total if memory is None else max(memory - CUDA_CONTEXT_BYTES, 0)
            torch.cuda.set_per_process_memory_fraction(min(allowed / total, 1.0), device)
    cores = [math.ceil(quota / period) for quota, period in _cgroup_limits("cpu.max")]
    if hasattr(os, "sched_getaffinity"):
        cores.append(len(os.sched_getaffinity(0)))
    torch.set_num_threads(min([torch.get_num_threads(), *cores]))


def is_limited() -> bool:
    return _memory_limit is not None


def choose_devices(asked: str) -> list[torch.device]:
    """Where the model may go: on the first if it fits there, else on all of them."""
    cards, has_mps = torch.cuda.device_count(), torch.backends.mps.is_available()
    if asked in ("auto", "cuda") and torch.cuda.is_available():
        return [torch.device("cuda", card) for card in range(cards)]
    if asked == "auto":
        return [torch.device("mps" if has_mps else "cpu")]
    device = torch.device(asked)
    if (device.type == "cuda" and (device.index is None or device.index >= cards)) or (
        asked == "mps" and not has_mps
    ):
        usable = ["cpu", *(f"cuda:{card}" for card in range(cards)), *(["mps"] if has_mps else [])]
        raise InputError(f"There is no device '{asked}' here. Use --device {' or '.join(usable)}.")
    return [device]


def choose_dtype(device: torch.device, parameters: int, stored: object) -> DtypeName:
    if device.type == "cpu" or parameters < SMALL_MODEL:
        return "float32"
    lacks_bfloat16 = device.type == "cuda" and not torch.cuda.is_bf16_supported(False)
    return "float16" if stored == torch.float16 or lacks_bfloat16 else "bfloat16"


def block_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Arithmetic between two checkpoints: some seconds' worth on a slow device of this kind."""
    if device.type != "cuda":
        return {"cpu": 3e12, "mps": 1e13}[device.type]
    processors = torch.cuda.get_device_properties(device).multi_processor_count
    return float(processors * (1.5e12 if dtype == torch.float32 else 1.5e13))


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    return f"cpu ({torch.get_num_threads()} threads)" if device.type == "cpu" else str(device)


def free_memory(device: torch.device) -> int:
    """Bytes that this process could still take on the device."""
    free = _unclaimed_memory(device)
    if _memory_limit is None:
        return free
    if device.type == "cuda":
        taken = torch.cuda.memory_allocated(device) + CUDA_CONTEXT_BYTES
    else:
        taken = used_memory(device)
    return max(min(free, _memory_limit - taken), 0)


def _unclaimed_memory(device: torch.device) -> int:
    if device.type == "cuda":
        idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + idle
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    limits = (limit - used_memory(device) for [limit] in _cgroup_limits("memory.max"))
    return min([psutil.virtual_memory().available, *limits])


def used_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.memory_reserved(device)
    if device.type == "mps":
        return torch.mps.driver_allocated_memory()
    return psutil.Process().memory_info().rss


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA has an exception of its own for this."""
    words = ("out of memory", "can't allocate memory")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and any(word in str(error) for word in words)
    )


def _cgroup_limits(name: str) -> list[list[int]]:
    """Caps set by a container or a job scheduler, which the system's figures leave out."""
    try:
        group = Path(Path("/proc/self/cgroup").read_text().rpartition("::/")[2].strip())
        files = [Path("/sys/fs/cgroup", folder, name) for folder in (group, *group.parents)]
        limits = [file.read_text().split() for file in files if file.exists()]
    except OSError:
        return []
    return [list(map(int, limit)) for limit in limits if limit[0] != "max"]
