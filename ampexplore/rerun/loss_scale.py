"""Runs code that has a GradScaler or a backward of its own under another loss scale."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from ..runtime.internals.amp import set_scale
from ..runtime.internals.dispatcher import unobserved
from ..runtime.internals.hook_points import hook, hook_overrides
from ..runtime.program.program import Program
from .sites import in_backward


def with_scale(program: Program, scale: float) -> Program:
    return replace(program, region=partial(_scalers_at, program, scale))


def with_seeds_times(program: Program, factor: float) -> Program:
    """Each backward starts from gradients that are multiplied by this factor."""
    return replace(program, region=partial(_seeds_times, program, factor))


@contextmanager
def _seeds_times(program: Program, factor: float) -> Iterator[None]:
    thread = threading.get_ident()
    with program.region(), ExitStack() as stack:

        @hook(stack, "torch.autograd._engine_run_backward")
        def run_backward(run_engine: Any, roots: Any, seeds: Any, *args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() == thread and not in_backward():  # A reentrant checkpoint's are scaled already.
                with unobserved():
                    seeds = tuple(None if seed is None else seed * factor for seed in seeds)
            return run_engine(roots, seeds, *args, **kwargs)

        yield


@contextmanager
def _scalers_at(program: Program, scale: float) -> Iterator[None]:
    """Each GradScaler starts from this scale."""
    started: list[Any] = []

    def start(stock: Any, scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not any(scaler is other for other in started):
            started.append(scaler)
            stack.callback(set_scale(scaler, scale))
        return stock(scaler, *args, **kwargs)

    with program.region(), ExitStack() as stack:
        hook_overrides(stack, "torch.amp.GradScaler.scale", start)
        yield
