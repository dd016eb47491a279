"""How many rows go through the model at once."""

from collections.abc import Callable
from dataclasses import dataclass

from glitchprober.engine.errors import JobError
from glitchprober.engine.model.hardware import block_flops, is_out_of_memory
from glitchprober.engine.model.kernels.onednn import HAS_AVX512
from glitchprober.engine.model.language_model import LanguageModel
from glitchprober.engine.model.rows import Head
from glitchprober.engine.records.probe import Probe
from glitchprober.engine.steps import Steps, T

# Positions in a pass beyond which the device gets no faster. A CPU gets slower, as activations
# outgrow its caches.
BEST_POSITIONS = {"cpu": 768 if HAS_AVX512 else 1536, "mps": 4096, "cuda": 16384}
CPU_BUDGET = 768 << 20
MAX_BLOCK = 32768


@dataclass(frozen=True)
class Batching:
    first_pass: int  # rows in a first pass
    open_rows: int  # undecided rows that go on together

    def halved(self) -> "Batching":
        return Batching(max(1, self.first_pass // 2), max(1, self.open_rows // 2))


def retry_with_less(attempt: Callable[[], Steps[T]], halve: Callable[[], bool]) -> Steps[T]:
    """Starts over while memory runs out. `halve` shrinks the batch, and says whether it could."""
    while True:
        try:
            return (yield from attempt())
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        if not halve():  # outside the handler, whose traceback keeps the tensors alive
            raise JobError("Out of memory even with one token at a time. Free some and resume.")


def choose_batching(model: LanguageModel, probe: Probe, head: Head, asked: int | None) -> Batching:
    """Fits the memory that is free now. Powers of two, so that small changes to it change nothing:
    in half precision, near-ties depend on the batch."""
    if asked:
        return Batching(asked, asked)
    budget, logits, position = _budget(model), model.rows * 4, _activations(model, probe.longest)
    first_pass = head.cache_bytes(probe.positions) + probe.positions * position + 2 * logits
    open_row = head.cache_bytes(probe.positions + probe.max_new_tokens - 1) + position + logits
    best = BEST_POSITIONS[model.device.type]
    return Batching(
        first_pass=_power_of_two(min(budget // 2 // first_pass, best * 3 // 2 // probe.positions)),
        open_rows=_power_of_two(min(budget // open_row, best)),
    )


def rows_per_pass(model: LanguageModel, head: Head, shared: int, positions: int, read: int) -> int:
    """For rows of so many `positions` after a head of `shared`, with logits for `read` of them."""
    activations = positions * _activations(model, shared + positions)
    row = head.cache_bytes(positions) + activations + 2 * read * model.rows * 4
    best = BEST_POSITIONS[model.device.type]
    return _power_of_two(min(_budget(model) // 2 // row, best * 3 // 2 // positions))


def block_size(probe: Probe, model: LanguageModel) -> int:
    """Tokens between two checkpoints."""
    # A probe that can fail only at the end of its reply also generates, and confirms, much more.
    later_positions = 1.5 if probe.can_fail_early else probe.max_new_tokens
    flops = 2 * model.module.num_parameters() * (probe.positions + later_positions)
    return int(min(max(block_flops(model.device, model.module.dtype) // flops, 8), MAX_BLOCK))


def _budget(model: LanguageModel) -> int:
    budget = model.free_memory() // 2
    return min(budget, CPU_BUDGET) if model.device.type == "cpu" else budget


def _activations(model: LanguageModel, length: int) -> int:
    """Bytes that one position of a sequence of that length takes in one layer."""
    values: int = 24 * model.config.hidden_size + 3 * model.config.num_attention_heads * length
    return values * model.module.dtype.itemsize


def _power_of_two(at_most: int) -> int:
    return 1 << max(at_most, 1).bit_length() - 1
