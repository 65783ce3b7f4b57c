"""A torch-function mode that only changes a call's arguments, and that the rest of torch does not notice."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

from .compat import BACKWARD_CALLS, C, never_compile
from .dynamo_tables import fill_before_patching
from .hook_points import patched
from .ops import Args, Kwargs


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
        if func in BACKWARD_CALLS:
            with self._back_on_in_the_engine():
                return func(*args, **kwargs)
        return func(*args, **kwargs)

    @contextmanager
    def installed(self) -> Iterator[None]:
        fill_before_patching()
        with ExitStack() as stack:
            stack.enter_context(patched(torch.overrides, "has_torch_function", has_other_overrides))
            state = getattr(torch._dynamo.variables.torch_function, "SymbolicTorchFunctionState", None)
            if hasattr(state, "in_torch_function_mode"):
                stack.enter_context(patched(state, "in_torch_function_mode", _traces_another_mode))
            stack.enter_context(self)
            yield

    def _back_on_in_the_engine(self) -> Any:
        """Torch takes a mode off while it handles a call, and a custom backward or a recomputation needs it."""
        run_engine, home = torch.autograd._engine_run_backward, threading.get_ident()

        @torch._disable_dynamo
        def run_with_mode(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != home:
                return run_engine(*args, **kwargs)
            with _mode_stack([self, *_get_current_function_mode_stack()]):
                return run_engine(*args, **kwargs)

        return patched(torch.autograd, "_engine_run_backward", run_with_mode)


never_compile(TransparentFunctionMode.__torch_function__)


def has_other_overrides(operands: Any) -> bool:
    """`has_torch_function` as it would answer with no quiet mode on."""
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
