"""The dispatcher's keys and kernels, and how to get past them."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial, reduce
from typing import Any

import torch

from .compat import C
from .lookup import private
from .modes import dispatch_modes_off

DispatchKey = private("torch._C.DispatchKey")
# The name of the key under which a type of device has its kernels: "CUDA" for "cuda".
backend_key = private("torch._C._dispatch_key_for_device")
# Within these blocks, ops skip the kernels of a key set, of autocast, or of autograd.
keys_off = private("torch._C._ExcludeDispatchKeyGuard")
autocast_off = private("torch._C._DisableAutocast")
below_autograd = private("torch._C._AutoDispatchBelowAutograd")


def key_set(*names: str) -> Any:
    sets = [C.DispatchKeySet(C._dispatch_key_parse(name)) for name in names]
    return reduce(lambda a, b: a | b, sets)


def autocast_key(device: str) -> str:
    return f"Autocast{device.upper()}"


AUTOGRAD_KEYS = key_set("AutogradFunctionality", "AutogradOther", "AutogradNestedTensor")
AUTOCAST_KEYS = key_set("AutocastCPU", "AutocastCUDA", "AutocastXPU", "AutocastMPS")
_HIDDEN_KEYS = AUTOGRAD_KEYS | AUTOCAST_KEYS


def has_kernel(op_name: str, key: str) -> bool:
    return bool(C._dispatch_has_kernel_for_dispatch_key(op_name, key))


def has_python_kernel(op_name: str, key: str) -> bool:
    namespace, name = op_name.split("::")
    return f"{namespace}/{name}/{key}" in torch.library._impls


def find_op(op_name: str) -> Any:
    """ "aten::add.Tensor" as `torch.ops.aten.add.Tensor`."""
    namespace, name = op_name.split("::")
    name, _, overload = name.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), name), overload or "default")


class unobserved:
    """Run ops of our own where no mode, transform, autocast region or autograd graph sees them."""

    __slots__ = ("_guards",)

    def __enter__(self) -> None:
        self._guards = [C.DisableTorchFunction(), C._ExcludeDispatchKeyGuard(_HIDDEN_KEYS)]
        if C._len_torch_dispatch_stack():
            self._guards.insert(1, dispatch_modes_off())
        for guard in self._guards:
            guard.__enter__()
        if C._are_functorch_transforms_active():  # They would wrap our results. This guard acts once it is made.
            self._guards.append(C._DisableFuncTorch())

    def __exit__(self, *_: object) -> None:
        for guard in reversed(self._guards):
            guard.__exit__(None, None, None)


@contextmanager
def wrapped_composite(op: Any, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Have `wrapper` called, with torch's own kernel as its first argument, wherever a composite op runs."""
    spend_override_warning()
    stock: Any = torch.library.get_kernel(op, "CPU")

    @torch._disable_dynamo
    def kernel(*args: Any, **kwargs: Any) -> Any:
        with C.DisableTorchFunction():
            return wrapper(partial(stock.call_boxed, key_set("CPU")), *args, **kwargs)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(op, kernel, "CompositeImplicitAutograd")
        yield


@cache
def spend_override_warning() -> None:
    """Torch warns once per process that a kernel was overridden. It is about us, so keep it quiet."""
    library = torch.library.Library("aten", "IMPL")
    stderr, silence = os.dup(2), os.open(os.devnull, os.O_WRONLY)
    try:
        os.dup2(silence, 2)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            library.impl("mm", torch.library.fallthrough_kernel, "AutocastMTIA")
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
        os.close(silence)
        library._destroy()
