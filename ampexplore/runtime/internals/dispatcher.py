"""The dispatcher's keys and kernels, and how to get past them."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial, reduce
from typing import Any

import torch

from .compat import C
from .lookup import private
from .modes import dispatch_modes_off

DispatchKey = private("torch._C.DispatchKey")
key_named = private("torch._C._dispatch_key_parse")
keys_of = private("torch._C._dispatch_keys")  # The key set of a tensor.
is_key_off = private("torch._C._dispatch_tls_is_dispatch_key_excluded")
# The name of the key under which a type of device has its kernels: "CUDA" for "cuda".
backend_key = private("torch._C._dispatch_key_for_device")
# Within these blocks, ops skip the kernels of a key set, of autocast, or of autograd.
keys_off = private("torch._C._ExcludeDispatchKeyGuard")
autocast_off = private("torch._C._DisableAutocast")
below_autograd = private("torch._C._AutoDispatchBelowAutograd")
# Within this block in a dispatch mode, the keys are as they were where the op was called.
keys_as_called = private("torch._C._RestorePythonTLSSnapshot")
# Within this block, ops prefer their kernels in Python, as they do while a graph is traced.
python_dispatcher_on = private("torch._dispatch.python.enable_python_dispatcher")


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


def has_any_kernel(op_name: str) -> bool:
    """False for an op that only TorchScript knows."""
    return bool(C._dispatch_has_kernel(op_name))


def has_fallback(key: Any) -> bool:
    return bool(C._dispatch_has_backend_fallback(key))


def all_op_names() -> list[str]:
    return C._dispatch_get_all_op_names()


def ops_with_kernel(key: str) -> list[str]:
    return C._dispatch_get_registrations_for_dispatch_key(key)


def dump_of_kernels(op_name: str) -> str:
    """The dispatcher's own account of an op: a line for each kernel, with its key and where it was registered."""
    return C._dispatch_dump(op_name)


def resolved_key(op: Any, key: Any) -> Any:
    """The key, perhaps an alias, whose kernel serves an op at this key."""
    return torch._ops.resolve_key(op, key)


def kernel_at(op: Any, key: Any) -> Callable[..., Any]:
    """An op's kernel at one key, to be called with the op's arguments."""
    return partial(op._op_dk, key)


def forget_python_kernels(op: Any) -> None:
    """Have an op look up its kernels anew. Call it after a change to `op.py_kernels`."""
    op._dispatch_cache.clear()


def library_for_block(namespace: str) -> AbstractContextManager[torch.library.Library]:
    """A library whose kernels are taken out of the dispatcher when the block ends."""
    return torch.library._scoped_library(namespace, "IMPL")


def drop_python_keys() -> None:
    """Turn off the keys that a dispatch mode turns on."""
    for key in (DispatchKey.Python, DispatchKey.PythonTLSSnapshot):
        C._dispatch_tls_set_dispatch_key_included(key, False)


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

    with library_for_block("aten") as library:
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


def destroy(library: torch.library.Library) -> None:
    """Take a library's kernels out of the dispatcher."""
    library._destroy()
