"""What the checks cost beside the capture that they read."""

import time

import torch
from torch import nn

import ampexplore as ax


def findings() -> str:
    parts = []
    for depth in (20, 200):
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.TransformerEncoderLayer(16, 2, 32) for _ in range(depth)))
        x = torch.randn(4, 2, 16)
        ax.capture(model[0], (x,), dtype="float16", rules="cuda")
        times = [time.process_time()]
        run = ax.capture(model, (x,), dtype="float16", rules="cuda", loss=lambda y: y[0, 0, 0])
        for _ in range(2):
            times.append(time.process_time())
            list(run.findings)
        start, captured, first, second = *times, time.process_time()
        parts.append(
            f"{len(run.table()):,} ops: {(first - captured) / (captured - start):.2f} of the capture's time, "
            f"and {(second - first) / (captured - start):.3f} when asked again"
        )
    return "; ".join(parts)


BENCHMARKS = {"findings": findings}
