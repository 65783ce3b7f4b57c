"""What `ax.watch` costs while nothing goes wrong."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

import ampexplore as ax
from ampexplore.monitor.finite_checks import GradientChecks
from ampexplore.monitor.guard_steps import GuardSteps
from ampexplore.runtime.internals.hook_points import patched

from .overhead import gpt2
from .timing import in_turns


class OwnTime:
    """Adds up the time spent in some methods. The difference of two steps is near the machine's noise."""

    def __init__(
        self, stack: ExitStack, methods: dict[type, str], clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self.seconds, self._depth, self._clock = 0.0, 0, clock
        for owner, names in methods.items():
            for name in names.split():
                stack.enter_context(patched(owner, name, self._timed(getattr(owner, name))))

    def take(self) -> float:
        seconds, self.seconds = self.seconds, 0.0
        return seconds

    def _timed(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            start, self._depth = self._clock(), self._depth + 1
            try:
                return method(*args, **kwargs)
            finally:
                self._depth -= 1
                self.seconds += 0 if self._depth else self._clock() - start

        return run


def watched_step(device: str = "cpu") -> str:
    """Float32 on a CPU, whose slow half-precision matmuls would flatter the ratio."""
    model, ids = gpt2(256, device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    own: list[float] = []

    def step(fn: Any) -> None:
        with torch.autocast(device, torch.bfloat16, enabled=device != "cpu"):
            loss = fn(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    def watched() -> None:
        timer.take()
        step(guard)
        own.append(timer.take())

    with ExitStack() as stack:
        timer = OwnTime(
            stack, {GuardSteps: "before after _after_backward _after_update", GradientChecks: "listen read"}
        )
        guard = ax.watch(model, optimizer=optimizer)
        seconds = in_turns(9, plain=lambda: step(model), watched=watched)
    plain = seconds["plain"]
    return (
        f"GPT-2 124M, 256 tokens, fused AdamW ({plain:.2f} s a step): watched {seconds['watched'] / plain:.3f} times; "
        f"the guard's own work is {statistics.median(own) / plain:.1%} of a step"
    )


BENCHMARKS = {"watch": watched_step}
