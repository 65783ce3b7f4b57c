"""Hooks on optimizers, schedulers and scalers, to undo what they change and to tell their ops from the model's."""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial
from typing import Any, get_args

from torch.optim import optimizer as optimizers

from ...runtime.internals.hook_points import hook_overrides
from ...runtime.internals.ops import Args, Kwargs
from .collectors.base import ScalerMethod
from .recorder import Recorder


def hook_optimizers(stack: ExitStack, recorder: Recorder) -> None:
    def apart(closure: Any) -> Any:
        """A closure runs forward and backward, within the optimizer's step."""

        def run() -> Any:
            thread = recorder.calls.thread
            before, thread.optimizing = thread.optimizing, ""
            try:
                return closure()
            finally:
                thread.optimizing = before

        return run if callable(closure) else closure

    def before_step(optimizer: Any, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
        if not recorder.is_active_here():
            return None
        recorder.undo.keep(optimizer)
        recorder.calls.thread.optimizing = f"{type(optimizer).__name__}.step"
        if "closure" in kwargs:
            return args, kwargs | {"closure": apart(kwargs["closure"])}
        return (*args[:1], *map(apart, args[1:2]), *args[2:]), kwargs

    def after_step(*_: Any) -> None:
        recorder.calls.thread.optimizing = ""

    stack.callback(optimizers.register_optimizer_step_pre_hook(before_step).remove)
    stack.callback(optimizers.register_optimizer_step_post_hook(after_step).remove)

    def advance(stock: Any, scheduler: Any, /, *args: Any, **kwargs: Any) -> Any:
        if recorder.is_active_here():
            recorder.undo.keep(scheduler)
        return stock(scheduler, *args, **kwargs)

    hook_overrides(stack, "torch.optim.lr_scheduler.LRScheduler.step", advance)


def hook_scalers(stack: ExitStack, recorder: Recorder) -> None:
    running: set[tuple[int, str]] = set()  # A subclass may call the method that it overrides.

    def call(name: ScalerMethod, method: Any, scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (key := (id(scaler), name)) in running or not recorder.is_active_here():
            return method(scaler, *args, **kwargs)
        recorder.undo.keep(scaler)
        for collector in recorder.collectors:
            collector.before_scaler(name, scaler)
        running.add(key)
        try:
            result = method(scaler, *args, **kwargs)
        finally:
            running.remove(key)
        for collector in recorder.collectors:
            collector.after_scaler(name, scaler)
        return result

    for name in get_args(ScalerMethod):
        hook_overrides(stack, f"torch.amp.GradScaler.{name}", partial(call, name))
