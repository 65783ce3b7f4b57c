"""What `run --step` needs so that its recording misses nothing of the chosen step. `--watch` needs none of it.

The recording's patches come only when the step begins, and that may be in the middle of a line of the script.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from ..runtime.internals.hook_points import hook, hook_overrides


class LateStart:
    """Begins a step that has called no model with gradients, and sends calls on to the patches that came too late.

    `begin` begins the step if it is due, and says whether it did. `is_open` says whether the step has begun.
    """

    def __init__(self, begin: Callable[[], bool], is_open: Callable[[], bool]) -> None:
        self._begin = begin
        self._is_open = is_open
        self._is_looking_up = False

    def hook_scalers(self, stack: ExitStack) -> None:
        """For the whole script, since `scaler.scale(model(x))` looks its method up before the model runs."""
        hook_overrides(stack, "torch.amp.GradScaler.scale", self._scale)

    def hook_next_step(self, stack: ExitStack) -> None:
        """For the time just before the step. The `with autocast()` that begins it has looked up its way out already."""
        hook(stack, "torch.Tensor.backward")(self._backward)
        hook(stack, "torch.autocast.__exit__")(partial(self._look_up_again, "__exit__"))

    def _backward(self, stock: Any, loss: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling() and self._begin():
            return loss.backward(*args, **kwargs)
        return stock(loss, *args, **kwargs)

    def _scale(self, stock: Any, scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            self._begin()
        return self._look_up_again("scale", stock, scaler, *args, **kwargs)

    def _look_up_again(self, name: str, stock: Any, thing: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call the method as it is now. That leads here a second time, and then on to `stock`."""
        if torch.compiler.is_dynamo_compiling() or not self._is_open() or self._is_looking_up:
            return stock(thing, *args, **kwargs)
        self._is_looking_up = True
        try:
            return getattr(thing, name)(*args, **kwargs)
        finally:
            self._is_looking_up = False
