"""Errors, arrays, options and storage: what every other package may use."""

import os

VERSION = "0.1.0"


def usable_cpus() -> int:
    """Return the number of processors that this process may use, which under SLURM or taskset is not all of them."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
