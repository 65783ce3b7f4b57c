"""How time and memory grow with the number of ops."""

from __future__ import annotations

import gc
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path

import ampexplore as ax

from .overhead import NARROW, gpt2

PARTS = ("capture", "findings", "report")


def _each_part(layers: int, measure: Callable[[Callable[[], object]], float]) -> tuple[int, list[float]]:
    model, ids = gpt2(16, n_layer=layers, **NARROW)
    runs: list[ax.Capture] = []
    with tempfile.TemporaryDirectory() as folder:
        costs = [
            measure(lambda: runs.append(ax.capture(model, ids, {"labels": ids}, dtype="bf16"))),
            measure(lambda: runs[0].findings),
            measure(lambda: runs[0].to_html(Path(folder) / "report.html", "eager")),
        ]
    return len(runs[0].table()), costs


def _seconds(work: Callable[[], object]) -> float:
    gc.collect()
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _python_bytes(work: Callable[[], object]) -> float:
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def scaling() -> str:
    _each_part(1, _seconds)
    growth = {}
    for name, measure, rounds in (("time", _seconds, 5), ("memory", _python_bytes, 1)):
        trials = [[_each_part(layers, measure) for layers in (12, 122)] for _ in range(rounds)]
        small, large = ([min(trial[size][1][part] for trial in trials) for part in range(3)] for size in (0, 1))
        growth[name] = ", ".join(f"{part} {b / a:.1f}" for part, a, b in zip(PARTS, small, large, strict=True))
    (few, _), (many, _) = trials[0]
    return f"{few:,} to {many:,} ops ({many / few:.1f} times): time: {growth['time']}; memory: {growth['memory']}"


BENCHMARKS = {"scaling": scaling}
