"""Turns a call into the same call in float32."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..emulation.math_modes import without_tf32
from ..internals.compat import HALF_DTYPES, C
from ..internals.dispatcher import AUTOCAST_KEYS
from ..internals.ops import Args, Kwargs, tensors_among

_T: Any = torch.Tensor
_HALF_TYPES = (torch.HalfTensor, torch.BFloat16Tensor, "torch.HalfTensor", "torch.BFloat16Tensor")
_AUGMENTED = frozenset("add sub mul div truediv floordiv mod pow matmul".split())


def map_arguments(change: Callable[[Any], Any], args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """The arguments of a torch function, with each one changed, also within lists and tuples."""

    def each(item: Any) -> Any:
        return type(item)(map(each, item)) if type(item) in (list, tuple) else change(item)

    return tuple(map(each, args)), {name: each(item) for name, item in kwargs.items()}


def widened(
    func: Any,
    args: Args,
    kwargs: Kwargs,
    widen: Callable[[torch.Tensor], torch.Tensor] = _T.float,
    dtype: torch.dtype = torch.float32,
) -> tuple[Any, Args, Kwargs]:
    """The call with `dtype` in place of each half-precision tensor and dtype."""
    if func is _T.view and any(isinstance(arg, torch.dtype) for arg in (*args, *kwargs.values())):
        return func, args, kwargs  # It reads bits.

    def wide(item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            return widen(item) if item.dtype in HALF_DTYPES and item.dtype is not dtype else item
        if isinstance(item, torch.dtype):
            return dtype if item in HALF_DTYPES else item
        return dtype if func is _T.type and item in _HALF_TYPES else item

    if func in (_T.half, _T.bfloat16):
        func, args = _T.to, (args[0], dtype)
    with C.DisableTorchFunction():
        return (func, *map_arguments(wide, args, kwargs))


def without_autocast() -> Any:
    """Stops autocast's casts and leaves its flags, so that code which asks for them takes the same path."""
    return C._ExcludeDispatchKeyGuard(AUTOCAST_KEYS)


@contextmanager
def full_float32() -> Iterator[None]:
    """No autocast and no TF32. Attention may be unfused, since the kernel that the code names may lack float32."""
    had_math = C._get_math_sdp_enabled()
    try:
        C._set_sdp_use_math(True)
        with without_autocast(), without_tf32():
            yield
    finally:
        C._set_sdp_use_math(had_math)


def targets(func: Any, args: Args, kwargs: Kwargs) -> list[torch.Tensor]:
    """The tensors that a call is about to write its result into, as far as its form tells."""
    name = getattr(func, "__name__", "").partition(".")[0]
    if name.startswith("__"):
        in_place = name == "__setitem__" or (name.startswith("__i") and name[3:-2] in _AUGMENTED)
    else:
        in_place = name.endswith("_") or kwargs.get("inplace") is True
    return tensors_among(args[:1] if in_place else (), [kwargs.get("out")])


def narrowest(tensors: list[torch.Tensor]) -> torch.dtype | None:
    floats = [tensor.dtype for tensor in tensors if tensor.is_floating_point()]
    return min(floats, key=lambda dtype: dtype.itemsize, default=None)
