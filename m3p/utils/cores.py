"""This process's CPU cores. It is apart from `hardware`, so that preparing data need not import torch."""

import os


def allowed_cores() -> list[int]:
    """The cores that the scheduler lets this process run on, which can be fewer than the machine has."""
    return sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def usable_cores() -> int:
    """How many cores this process may run on. Other ranks may share them: see `DistributedContext.cores`."""
    return len(allowed_cores())
