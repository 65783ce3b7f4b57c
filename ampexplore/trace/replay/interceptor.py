"""The function mode of a rerun, which makes each call as a plan says, and shows it to a watcher."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

from ..internals import function_mode, hook_points
from ..internals.compat import C
from ..internals.ops import Args
from .plan import Plan
from .tape import Watcher


class Interceptor(TorchFunctionMode):
    def __init__(self, plan: Plan, watcher: Watcher | None) -> None:
        super().__init__()
        self.default, self.watcher = plan.default, watcher
        self._call = partial(watcher.call, plan.call) if watcher else plan.call

    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        return self._call(func, args, kwargs or {})

    def hook(self, stack: ExitStack) -> None:
        hook_points.replace(stack, "torch.overrides.has_torch_function", self._has_other_overrides)
        if self.default or self.watcher:
            for kind in ("ScriptFunction", "ScriptMethod"):
                hook_points.hook(stack, f"torch._C.{kind}.__call__")(self._call_script)
        if self.default:
            self.default.hook(stack, self.is_active_here)
        if self.watcher:
            self.watcher.hook(stack)

    @contextmanager
    def in_backward(self) -> Iterator[None]:
        """Torch takes a mode off while it is handling `backward`, but recomputed calls must meet it again."""
        region = self.default.region if self.default else nullcontext
        with C._EnableTorchFunction(), nullcontext() if self.is_active_here() else self, region():
            yield

    def is_active_here(self) -> bool:
        return self in _get_current_function_mode_stack()

    def absent(self) -> AbstractContextManager[Any]:
        is_on_top = _get_current_function_mode_stack()[-1:] == [self]
        return torch.overrides._pop_mode_temporarily() if is_on_top else nullcontext()

    def _call_script(self, stock: Any, script: Any, /, *args: Any, **kwargs: Any) -> Any:
        """No mode sees TorchScript, so each call of it is handed over as one call."""
        func: Any = partial(stock, script)
        if not self.is_active_here():
            return func(*args, **kwargs)
        func.__name__ = f"TorchScript {script.name}"
        with self.absent():
            return self._call(func, args, kwargs)

    def _has_other_overrides(self, operands: Any) -> bool:
        """Transformer layers leave their fast path for any mode, and must not for this one."""
        with self.absent():
            return function_mode.has_other_overrides(operands)
