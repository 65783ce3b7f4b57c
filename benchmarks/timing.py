from __future__ import annotations

import gc
import statistics
import time
from collections.abc import Callable

import torch


def in_turns(rounds: int, warm_up: bool = True, **work: Callable[[], object]) -> dict[str, float]:
    """Median seconds of each piece of work. Taking turns spreads the machine's noise over all of them."""
    times: dict[str, list[float]] = {name: [] for name in work}
    for _ in range(rounds + warm_up):
        for name, run in work.items():
            gc.collect()
            start = time.perf_counter()
            run()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds[warm_up:]) for name, seconds in times.items()}
