"""Peak memory, each in a process of its own."""

from __future__ import annotations

import multiprocessing
import resource
import sys
from collections.abc import Callable
from typing import Any


def in_new_process(work: Callable[..., Any], *args: Any) -> Any:
    """Run `work` in a process that no earlier benchmark has used, and give its result."""
    with multiprocessing.get_context("forkserver").Pool(1) as pool:
        return pool.apply(work, args)


def peak_bytes(work: Callable[..., object], *args: Any) -> int:
    """The most that a new process held at once, while it ran `work`."""
    return in_new_process(_measured, work, *args)


def _measured(work: Callable[..., object], *args: Any) -> int:
    work(*args)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
