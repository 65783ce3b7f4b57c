"""Hands the calls of custom Functions, which no mode sees, to a rerun."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch.autograd.function import BackwardCFunction

from ..recorder.eager.functions import APPLY_IS_NATIVE
from ..runtime.internals.autograd import function_of
from ..runtime.internals.hook_points import hook
from ..runtime.internals.ops import Args, Kwargs

OWNER_OF_APPLY = "Function" if APPLY_IS_NATIVE else "function._SingleLevelFunction"


class FunctionApply:
    """`cls.apply`, in the form of a torch function that has the class's name."""

    def __init__(self, stock: Any, cls: type) -> None:
        self._stock, self.cls, self.__name__ = stock, cls, cls.__name__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._stock(self.cls, *args, **kwargs)


def hook_forward(stack: ExitStack, through: Callable[[FunctionApply, Args, Kwargs], Any]) -> None:
    @hook(stack, f"torch.autograd.{OWNER_OF_APPLY}.apply")
    def apply(stock: Any, cls: type, /, *args: Any, **kwargs: Any) -> Any:
        return through(FunctionApply(stock, cls), args, kwargs)


def hook_backward(stack: ExitStack, through: Callable[[type, Callable[[], Any]], Any]) -> None:
    def apply(stock: Any, ctx: Any, *gradients: Any) -> Any:
        return through(function_of(ctx), partial(stock, ctx, *gradients))

    for name in vars(BackwardCFunction).keys() & {"apply", "apply_boxed"}:
        hook(stack, f"torch.autograd.function.BackwardCFunction.{name}")(apply)


def is_torchs_own(cls: type) -> bool:
    """As that of a reentrant checkpoint, which only runs other code."""
    return cls.__module__.startswith("torch.")
