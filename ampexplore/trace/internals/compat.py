"""What differs among the supported versions of torch, and small tools for reaching into it."""

from __future__ import annotations

import gc
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import _disable_current_modes

from ...model.dtypes import HALVES

# The stubs of torch._C lack much of what is used here.
C: Any = torch._C

# Both are missing from torch 2.11.
redispatch_function: Callable[..., Any] | None = getattr(torch.overrides, "redispatch_function", None)
HAS_ISOLATE_RECOMPILES = "isolate_recompiles" in inspect.signature(torch.compile).parameters

BACKWARD_CALLS = (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad)
GENERATED_FOR_OP = "GeneratedBackwardFor_"  # Begins the name of the Function behind `register_autograd`.
HALF_DTYPES: tuple[torch.dtype, ...] = tuple(getattr(torch, name) for name in HALVES)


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


def patched(owner: Any, name: str, value: Any) -> Any:
    from . import hook_points

    return hook_points.patched(owner, name, value)


def refill(table: Any, before: Any) -> Any:
    """Put back the contents of a dict or a set that others refer to."""
    table.clear()
    table.update(before)
    return table


class unobserved:
    """Run ops of our own where no mode, transform, autocast region or autograd graph sees them."""

    __slots__ = ("_guards",)

    def __enter__(self) -> None:
        self._guards = [C.DisableTorchFunction(), C._ExcludeDispatchKeyGuard(_HIDDEN_KEYS)]
        if C._len_torch_dispatch_stack():
            self._guards.insert(1, _disable_current_modes())
        for guard in self._guards:
            guard.__enter__()
        if C._are_functorch_transforms_active():  # They would wrap our results. This guard acts once it is made.
            self._guards.append(C._DisableFuncTorch())

    def __exit__(self, *_: object) -> None:
        for guard in reversed(self._guards):
            guard.__exit__(None, None, None)


def never_compile(function: Any, nor_its_callees: bool = True) -> bool:
    """Have dynamo start no graph in a function, at no cost for each call. False if it cannot."""
    try:
        from torch._dynamo.types import FrameAction, FrameExecStrategy

        skip = FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP if nor_its_callees else FrameAction.DEFAULT)
        C._dynamo.eval_frame.set_code_exec_strategy(function.__code__, skip)
    except (ImportError, AttributeError):
        return False
    return True


@contextmanager
def rare_garbage_collection() -> Iterator[None]:
    """Recording makes many objects and no garbage, and would set the collector off every few ops."""
    before = gc.get_threshold()
    try:
        if before[0]:
            gc.set_threshold(max(before[0], 20_000), *before[1:])
        yield
    finally:
        gc.set_threshold(*before)


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    """The memory of a dense tensor. Sparse, nested and wrapper tensors have none of their own."""
    if not is_dense(tensor) and not (isinstance(tensor, FakeTensor) and tensor.layout is torch.strided):
        return None
    try:
        return tensor.untyped_storage()
    except (RuntimeError, NotImplementedError):  # functorch's wrappers
        return None


def address_of(tensor: torch.Tensor) -> int:
    """Equal for tensors that share memory, for as long as they live."""
    storage = storage_of(tensor)
    return tensor._cdata if storage is None else storage._cdata


def is_dense(tensor: torch.Tensor) -> bool:
    return (
        tensor.layout is torch.strided
        and not tensor.is_nested
        and type(tensor).__torch_dispatch__ is C._disabled_torch_dispatch_impl
    )
