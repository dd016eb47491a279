"""Loading a model, reading its vocabulary and running it."""

import os
from pathlib import Path

# A pass on a CPU otherwise spends much of its time on page faults. torch reads this once, at its
# first allocation, and warns where the kernel has no huge pages.
if Path("/sys/kernel/mm/transparent_hugepage").is_dir():
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
