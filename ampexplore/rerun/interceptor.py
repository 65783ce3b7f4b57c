"""The function mode of a rerun, which makes each call as a plan says, and shows it to a watcher."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..runtime.internals import frames, function_mode, hook_points, modes
from ..runtime.internals.compat import HALF_DTYPES
from ..runtime.internals.modes import function_modes, torch_function_off, torch_function_on
from ..runtime.internals.ops import Args, Kwargs
from ..runtime.internals.structures import named_tensors
from .concessions import Concessions, Parts
from .converted_call import CallPlace
from .custom_functions import FunctionApply, hook_forward
from .device_bound import OnDevice
from .host_dropout import dropout_on_host, is_dropout
from .plan import Format, SitePlan
from .watcher import Watcher


class Interceptor(TorchFunctionMode):
    """A call goes through the `watcher`, then through `parts`, and then to the plan. Either may be missing.

    `on_device` has the calls that must go back to the device while the plan's default computes on the host.
    """

    def __init__(
        self, plan: SitePlan, watcher: Watcher | None, parts: Parts | None, on_device: OnDevice | None
    ) -> None:
        super().__init__()
        self.default, self.watcher = plan.default, watcher
        self._plan, self._parts, self._on_device = plan, parts, on_device
        self._call: Format = partial(self._placed, plan.call) if on_device else plan.call
        self._function: Format = partial(self._placed, self._widened) if on_device else self._widened
        if parts:
            self._call, self._function = partial(parts.call, self._call), partial(parts.function, self._function)
        if watcher:
            self._call, self._function = partial(watcher.call, self._call), partial(watcher.function, self._function)

    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        return self._call(func, args, kwargs or {})

    def hook(self, stack: ExitStack) -> None:
        hook_points.replace(stack, "torch.overrides.has_torch_function", self._has_other_overrides)
        if self.default or self.watcher:
            for kind in ("ScriptFunction", "ScriptMethod"):
                hook_points.hook(stack, f"torch._C.{kind}.__call__")(self._call_script)
        if self.default or self.watcher or self._parts:
            hook_forward(stack, self._call_function)
        if self._plan.concedes:
            hook_points.hook(stack, "torch.finfo")(self._limits)
            hook_points.hook(stack, "torch.autograd.graph.saved_tensors_hooks.__enter__")(self._enter_saving)
        if self._parts:
            self._parts.hook(stack, self.is_active_here)
        if self.watcher:
            self.watcher.hook(stack)

    @contextmanager
    def in_backward(self) -> Iterator[None]:
        """Torch takes a mode off while it is handling `backward`, but recomputed calls must meet it again."""
        region = self.default.region if self.default else nullcontext
        with modes.present(self), region():
            yield

    def is_active_here(self) -> bool:
        return self in function_modes()

    def absent(self) -> AbstractContextManager[Any]:
        return modes.absent(self)

    def _enter_saving(self, stock: Any, hooks: Any) -> Any:
        """Autograd packs a tensor within the call that saves it, where torch has taken this mode off."""
        pack = hooks.pack_hook
        code = getattr(pack, "__code__", None)
        if not self.is_active_here() or code is None or frames.owner(code.co_filename) not in ("user", "library"):
            return stock(hooks)

        def pack_by_plan(tensor: torch.Tensor) -> Any:
            is_apart = isinstance(self._parts, Concessions) and self._parts.is_apart
            with torch_function_on(), nullcontext() if is_apart or self.is_active_here() else self:
                return pack(tensor)

        with hook_points.patched(hooks, "pack_hook", pack_by_plan):
            return stock(hooks)

    def _limits(self, stock: Any, *args: Any, **kwargs: Any) -> Any:
        is_apart = isinstance(self._parts, Concessions) and self._parts.is_apart
        if args and args[0] in HALF_DTYPES and self.is_active_here() and not is_apart:
            return self._plan.limits(args[0], stock)
        return stock(*args, **kwargs)

    def _call_function(self, func: FunctionApply, args: Args, kwargs: Kwargs) -> Any:
        return self._function(func, args, kwargs) if self.is_active_here() else func(*args, **kwargs)

    def _widened(self, func: FunctionApply, args: Args, kwargs: Kwargs) -> Any:
        """Autograd would round a Function's gradients to the dtypes of its inputs."""
        if self.default:
            _, args, kwargs = self.default.converted(None, args, kwargs, is_function=True)
        return func(*args, **kwargs)

    def _placed(self, run: Format, func: Any, args: Args, kwargs: Kwargs) -> Any:
        default, parts = self.default, self._parts
        assert default and self._on_device and isinstance(parts, Concessions)
        if not default.stand_ins.on_host or (place := self._on_device.place_for(func)) is None:
            return run(func, args, kwargs)
        func, args, kwargs = default.converted(func, args, kwargs, is_function=isinstance(func, FunctionApply))
        if is_dropout(func, args, kwargs):
            with default.region(), parts.leaving_alone():
                return dropout_on_host(func, args, kwargs, place)
        if kwargs.get("device") is not None:
            kwargs = {**kwargs, "device": place.device}
        with torch_function_off():
            places = [CallPlace(place.device, tensor.dtype) for _, tensor in named_tensors((args, kwargs))]
        with default.region():
            return parts.apart(func, args, kwargs, places)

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
