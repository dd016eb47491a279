"""Several processes on one scan. The leader owns the run, and deals whole blocks to the others."""

import os


def torchrun_rank() -> int | None:
    """This process's rank, if torchrun has started it along with others."""
    is_started = "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"
    return int(os.environ["RANK"]) if is_started else None
