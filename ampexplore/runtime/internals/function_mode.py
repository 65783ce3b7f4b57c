"""A torch-function mode that only changes a call's arguments, and that the rest of torch does not notice."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

from .compat import BACKWARD_CALLS, C, never_compile
from .dynamo_tables import fill_before_patching
from .hook_points import hook, replace
from .ops import Args, Kwargs

_DYNAMOS_MODES = "torch._dynamo.variables.torch_function.SymbolicTorchFunctionState"


class TransparentFunctionMode(TorchFunctionMode):
    """Stays on in backward, leaves fast paths open, and is not traced into dynamo's graphs."""

    def rewritten(self, func: Any, args: Args, kwargs: Kwargs) -> tuple[Any, Args, Kwargs]:
        raise NotImplementedError

    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        return self.run(func, args, kwargs or {})

    def run(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        func, args, kwargs = self.rewritten(func, args, kwargs)
        if func not in BACKWARD_CALLS:
            return func(*args, **kwargs)
        with ExitStack() as stack:
            hook(stack, "torch.autograd._engine_run_backward")(partial(self._run_engine, threading.get_ident()))
            return func(*args, **kwargs)

    @contextmanager
    def installed(self) -> Iterator[None]:
        fill_before_patching()
        with ExitStack() as stack:
            replace(stack, "torch.overrides.has_torch_function", has_other_overrides)
            with suppress(AttributeError):
                replace(stack, f"{_DYNAMOS_MODES}.in_torch_function_mode", _traces_another_mode)
            stack.enter_context(self)
            yield

    @torch._disable_dynamo
    def _run_engine(self, home: int, stock: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Torch takes a mode off while it handles a call, and a custom backward or a recomputation needs it."""
        if threading.get_ident() != home:
            return stock(*args, **kwargs)
        with _mode_stack([self, *_get_current_function_mode_stack()]):
            return stock(*args, **kwargs)


never_compile(TransparentFunctionMode.__torch_function__)


def has_other_overrides(operands: Any) -> bool:
    """`has_torch_function` as it would answer with no transparent mode on."""
    if torch.compiler.is_dynamo_compiling():
        return bool(C._has_torch_function(operands))
    with _mode_stack(
        [mode for mode in _get_current_function_mode_stack() if not isinstance(mode, TransparentFunctionMode)]
    ):
        return bool(C._has_torch_function(operands))


def _traces_another_mode(state: Any) -> bool:
    modes = (mode.value if mode.is_realized() else mode.peek_value() for mode in state.mode_stack)
    return not all(isinstance(mode, TransparentFunctionMode) for mode in modes)


@contextmanager
def only_mode(mode: TorchFunctionMode) -> Iterator[None]:
    """Have this mode and no other see the calls of a block, even where torch has turned modes off."""
    with _mode_stack([mode]), C._EnableTorchFunction():
        yield


@contextmanager
def _mode_stack(modes: list[Any]) -> Iterator[None]:
    before = _replace_stack(modes)
    try:
        yield
    finally:
        _replace_stack(before)


def _replace_stack(modes: list[Any]) -> list[Any]:
    before = [C._pop_torch_function_stack() for _ in range(C._len_torch_function_stack())]
    for mode in modes:
        C._push_on_torch_function_stack(mode)
    return before[::-1]


def remove(mode: TorchFunctionMode) -> bool:
    """Take a mode off this thread's stack, wherever it is. False if it was not there."""
    stack = _get_current_function_mode_stack()
    if mode not in stack:
        return False
    above = [C._pop_torch_function_stack() for _ in stack[stack.index(mode) :]]
    for other in reversed(above[:-1]):
        C._push_on_torch_function_stack(other)
    return True
