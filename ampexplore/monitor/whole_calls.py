"""The calls that are seen only from outside: those of compiled functions, and of a model that serves."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from types import FunctionType
from typing import Any, NamedTuple

import torch

from ..runtime.internals.hook_points import hook, patched
from ..runtime.internals.ops import Args, Kwargs


class Served(NamedTuple):
    """An outermost call of a model, or of its `generate`, without gradients."""

    callee: Callable[..., Any]
    args: Args
    kwargs: Kwargs

    def run(self) -> Any:
        return self.callee(*self.args, **self.kwargs)


def hook_compile(stack: ExitStack, through: Callable[..., Any]) -> None:
    """Each function that is compiled from now on is called through this one, as its first argument."""

    @hook(stack, "torch.compile")
    def compile(stock: Any, /, *args: Any, **kwargs: Any) -> Any:
        function = stock(*args, **kwargs)
        if not isinstance(function, FunctionType) or not (args or "model" in kwargs):
            return function
        return wraps(function)(lambda *args, **kwargs: through(function, *args, **kwargs))


def hook_generate(stack: ExitStack, through: Callable[..., Any]) -> None:
    """The `generate` of each module that is built from now on is called through this one, as its first argument."""
    kinds: set[type] = set()

    @hook(stack, "torch.nn.Module.__init__")
    def init(stock: Any, module: Any, /, *args: Any, **kwargs: Any) -> None:
        stock(module, *args, **kwargs)
        if torch.compiler.is_dynamo_compiling() or type(module) in kinds:
            return
        kinds.add(type(module))
        method = inspect.getattr_static(type(module), "generate", None)
        if isinstance(method, FunctionType):
            hooked = wraps(method)(lambda *args, **kwargs: through(method, *args, **kwargs))
            stack.enter_context(patched(type(module), "generate", hooked))


def before_compiled_code(stack: ExitStack, then: Callable[[], object]) -> None:
    """Call `then` when a compiled function is entered, before torch has noted the dispatch keys to run it with."""

    def entered(stock: Callable[[], bool]) -> bool:
        then()
        return stock()

    hook(stack, "torch._dynamo.eval_frame._is_skip_guard_eval_unsafe_stance")(entered)
