"""What the checks cost beside the capture that they read, and a whole diagnosis beside the plain step."""

import time

import torch
from torch import nn

import ampexplore as ax

from .overhead import gpt2, train_step
from .timing import in_turns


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


def diagnose_time() -> str:
    """A healthy step of GPT-2 124M with its capture. The plain step is in float32, as for `accuracy_time`."""
    model, ids = gpt2(256)

    def diagnose() -> None:
        found = ax.capture(model, ids, {"labels": ids}, dtype="bf16", rules="cuda").diagnose()
        assert all(finding.severity == "note" for finding in found)

    seconds = in_turns(3, plain=lambda: train_step(model, ids, autocast=False), ours=diagnose)
    return f"{seconds['ours'] / seconds['plain']:.1f} float32 steps of {seconds['plain']:.2f} s"


BENCHMARKS = {"findings": findings, "diagnose_time": diagnose_time}
