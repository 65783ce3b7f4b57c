"""Peak memory, each in a process of its own."""

from __future__ import annotations

import multiprocessing
import resource
import sys
from collections.abc import Callable
from typing import Any


def peak_bytes(work: Callable[..., object], *args: Any) -> int:
    """The most that a new process held at once, while it ran `work`."""
    with multiprocessing.get_context("forkserver").Pool(1) as pool:
        return pool.apply(_measured, (work, *args))


def _measured(work: Callable[..., object], *args: Any) -> int:
    work(*args)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
