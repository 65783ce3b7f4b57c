"""Sends tensors and generators that are meant for the missing device to the CPU."""

from __future__ import annotations

import re
from contextlib import ExitStack
from typing import Any

import torch

from ..internals.devices import parse_to
from ..internals.function_mode import TransparentFunctionMode
from ..internals.hook_points import hook, replace
from ..internals.ops import Args, Kwargs
from . import custom_kernels
from .host import Host
from .remarks import Remarks, asking_frame, line_matches, site_of

_T: Any = torch.Tensor
_CPU = torch.device("cpu")


def install(stack: ExitStack, device: str, remarks: Remarks) -> None:
    mode = _ToTheCpu(device, remarks)

    @hook(stack, "torch._dynamo.output_graph.SubgraphTracer.create_node")
    def create_node(
        stock: Any, tracer: Any, kind: str, target: Any, args: Any = None, kwargs: Any = None, *a: Any, **k: Any
    ) -> Any:
        """Dynamo does not trace the mode, so its nodes get the same changes."""
        if kind in ("call_function", "call_method") and args is not None:
            asked = getattr(_T, target, None) if kind == "call_method" else target
            func, args, kwargs = mode.redirected(asked, args, kwargs or {})
            if func is not asked:
                kind, target = "call_method", func.__name__
        return stock(tracer, kind, target, args, kwargs, *a, **k)

    @hook(stack, "torch.utils._device.DeviceContext.__init__")
    def default_device(stock: Any, context: Any, wanted: Any) -> None:
        stock(context, mode.placed(wanted))

    @hook(stack, "torch.serialization.default_restore_location")
    def restore_on_cpu(stock: Any, storage: Any, location: Any) -> Any:
        return stock(storage, mode.placed(location))

    @hook(stack, "concurrent.futures.ThreadPoolExecutor.submit")
    def submit_with_mode(stock: Any, pool: Any, task: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A mode holds for one thread, and weights are often loaded by several."""

        def with_mode() -> Any:
            with mode:
                return task(*args, **kwargs)

        return stock(pool, with_mode)

    replace(stack, "torch.Generator", _generator_class(mode))
    stack.enter_context(mode.host.in_force())
    custom_kernels.install(stack, device, mode)
    stack.enter_context(mode.installed())


class _ToTheCpu(TransparentFunctionMode):
    def __init__(self, device: str, remarks: Remarks) -> None:
        super().__init__()
        self._device, self._remarks = device, remarks
        self.host = Host(device, remarks)
        self._stays = {_T.pin_memory, getattr(_T, device, _T.pin_memory)}
        self._is_on_device, self._device_of = getattr(_T, f"is_{device}").__get__, _T.device.__get__
        self._compares_device = re.compile(rf"""\.device\b.*(==|!=|\bin\b).*["']{device}["':]""")

    def placed(self, wanted: Any) -> Any:
        """The CPU in place of a name for the missing device. A bare index means the accelerator."""
        if isinstance(wanted, torch.device):
            return _CPU if wanted.type == self._device else wanted
        is_ours = type(wanted) is int or (isinstance(wanted, str) and wanted.partition(":")[0] == self._device)
        return "cpu" if is_ours else wanted

    def run(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        return self.host.run(super().run, func, args, kwargs)

    def rewritten(self, func: Any, args: Args, kwargs: Kwargs) -> tuple[Any, Args, Kwargs]:
        if func in (self._device_of, self._is_on_device):
            if not self.host.holds(args[0]):
                self._note_question(func)
        elif func is torch.device:
            return func, (self._device, *args) if len(args) == 1 and type(args[0]) is int else args, kwargs
        return self.redirected(func, args, kwargs)

    def redirected(self, func: Any, args: Args, kwargs: Kwargs) -> tuple[Any, Args, Kwargs]:
        if func in self._stays:
            return _T.to, (args[0], "cpu"), {name: kwargs[name] for name in kwargs.keys() & {"memory_format"}}
        if kwargs:
            if "device" in kwargs:
                kwargs = {**kwargs, "device": self.placed(kwargs["device"])}
            if kwargs.get("pin_memory"):
                kwargs = {**kwargs, "pin_memory": False}
        if func is _T.to and len(args) > 1:
            args = (args[0], self.placed(args[1]), *args[2:])
        elif func is parse_to and args:
            args = (self.placed(args[0]), *args[1:])
        elif func is _T.type and len(args) > 1 and getattr(args[1], "__module__", None) == f"torch.{self._device}":
            args = (args[0], f"torch.{args[1].__name__}", *args[2:])
        elif func is _T.type and len(args) > 1 and isinstance(args[1], str):
            args = (args[0], args[1].replace(f".{self._device}.", "."), *args[2:])
        return func, args, kwargs

    def _note_question(self, func: Any) -> None:
        if (frame := asking_frame()) and (func == self._is_on_device or line_matches(frame, self._compares_device)):
            self._remarks.add(
                f"The code at {{where}} asks whether a tensor is on {self._remarks.title}, and is told that it is "
                "not. The real device may take another branch.",
                site_of(frame),
            )


def _generator_class(mode: _ToTheCpu) -> type:
    stock: Any = torch.Generator

    class LikeStock(type(stock)):  # type: ignore[misc]
        def __instancecheck__(cls, thing: Any) -> bool:
            return isinstance(thing, stock)

        def __subclasscheck__(cls, kind: type) -> bool:
            return issubclass(kind, stock)

    class Generator(stock, metaclass=LikeStock):
        def __new__(cls, device: Any = "cpu") -> Any:
            return stock(mode.placed(device))

    return Generator
