"""What `ax.watch` costs while nothing goes wrong."""

from __future__ import annotations

import statistics
import time

import torch

import ampexplore as ax
from ampexplore.monitor import finite_checks
from ampexplore.runtime.internals.hook_points import patched

from .overhead import gpt2
from .timing import in_turns


def watched_step(device: str = "cpu") -> str:
    """Float32 on a CPU, whose slow half-precision matmuls would flatter the ratio."""
    model, ids = gpt2(256, device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    guard = ax.watch(model, optimizer=optimizer)
    own: list[float] = []

    def timed(work):
        def run(*args):
            start = time.perf_counter()
            result = work(*args)
            own[-1] += time.perf_counter() - start
            return result

        return run

    def step(fn) -> None:
        with torch.autocast(device, torch.bfloat16, enabled=device != "cpu"):
            loss = fn(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    def watched() -> None:
        own.append(0.0)
        step(guard)

    # The difference of two steps is near the machine's noise, so the guard's own work is timed too.
    watcher = guard._watcher
    watcher.before, watcher.after = timed(watcher.before), timed(watcher.after)
    after_backward = finite_checks.after_backward
    with patched(finite_checks, "after_backward", lambda loss, then: after_backward(loss, timed(then))):
        seconds = in_turns(9, plain=lambda: step(model), watched=watched)
    plain = seconds["plain"]
    return (
        f"GPT-2 124M, 256 tokens, fused AdamW ({plain:.2f} s a step): watched {seconds['watched'] / plain:.3f} times; "
        f"the guard's own work is {statistics.median(own) / plain:.1%} of a step"
    )


BENCHMARKS = {"watch": watched_step}
