"""Turns a call into the same call in float32."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ..recorder.eager.calls import call_name
from ..runtime.internals.compat import HALF_DTYPES, NARROW_DTYPES
from ..runtime.internals.dispatcher import autocast_off
from ..runtime.internals.kernels import scaled_mm, unfused_attention_allowed
from ..runtime.internals.modes import torch_function_off
from ..runtime.internals.ops import Args, Kwargs, tensors_among
from ..runtime.internals.tensors import base_or_self
from ..runtime.internals.tf32 import without_tf32
from ..runtime.memory.room import is_full, piece_size

_T: Any = torch.Tensor
_HALF_TYPES = (torch.HalfTensor, torch.BFloat16Tensor, "torch.HalfTensor", "torch.BFloat16Tensor")
_PRODUCTS = frozenset("linear addmm mm bmm matmul einsum embedding conv1d conv2d conv3d".split())
_AUGMENTED = frozenset("add sub mul div truediv floordiv mod pow matmul".split())


def map_arguments(change: Callable[[Any], Any], args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """The arguments of a torch function, with each one changed, also within lists and tuples."""
    return _mapped(change, tuple(args)), {name: _mapped(change, item) for name, item in kwargs.items()}


def _mapped(change: Callable[[Any], Any], item: Any) -> Any:
    """No closure, which would refer to itself and so keep tensors alive until the next garbage collection."""
    if type(item) in (list, tuple):
        return type(item)([_mapped(change, part) for part in item])
    return change(item)


def reads_bits(func: Any, args: Args, kwargs: Kwargs) -> bool:
    return func is _T.view and any(isinstance(arg, torch.dtype) for arg in (*args, *kwargs.values()))


def widened(
    func: Any,
    args: Args,
    kwargs: Kwargs,
    widen: Callable[[torch.Tensor], torch.Tensor] = _T.float,
    dtype: torch.dtype = torch.float32,
    narrow: tuple[torch.dtype, ...] = NARROW_DTYPES,
) -> tuple[Any, Args, Kwargs]:
    """The call with `dtype` in place of each `narrow` tensor and dtype."""
    if reads_bits(func, args, kwargs):
        return func, args, kwargs

    def wide(item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            return widen(item) if item.dtype in narrow and item.dtype is not dtype else item
        if isinstance(item, torch.dtype):
            return dtype if item in narrow else item
        return dtype if func is _T.type and item in _HALF_TYPES else item

    if func is scaled_mm and narrow is NARROW_DTYPES:
        func = scaled_mm_in_float32
    if func in (_T.half, _T.bfloat16):
        func, args = _T.to, (args[0], dtype)
    with torch_function_off():
        return (func, *map_arguments(wide, args, kwargs))


def scaled_mm_in_float32(
    a: torch.Tensor,
    b: torch.Tensor,
    scale_a: torch.Tensor,
    scale_b: torch.Tensor,
    bias: torch.Tensor | None = None,
    scale_result: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> torch.Tensor:
    """`torch._scaled_mm` takes only float8. Its scales are for whole tensors, or for rows and columns."""
    result = (a.float() * scale_a) @ (b.float() * scale_b)
    return result if bias is None else result + bias


@contextmanager
def full_float32() -> Iterator[None]:
    """No autocast and no TF32. Attention may be unfused, since the kernel that the code names may lack float32."""
    # Autocast's flags stay, so that code which asks for them takes the same path.
    with unfused_attention_allowed(), autocast_off(), without_tf32():
        yield


def targets(func: Any, args: Args, kwargs: Kwargs) -> list[torch.Tensor]:
    """The tensors that a call is about to write its result into, as far as its form tells."""
    name = getattr(func, "__name__", "").partition(".")[0]
    if name.startswith("__"):
        in_place = name == "__setitem__" or (name.startswith("__i") and name[3:-2] in _AUGMENTED)
    else:
        in_place = name.endswith("_") or kwargs.get("inplace") is True
    return tensors_among(args[:1] if in_place else (), [kwargs.get("out")])


def writes_half(func: Any, args: Args, kwargs: Kwargs) -> bool:
    with torch_function_off():
        return any(target.dtype in HALF_DTYPES for target in targets(func, args, kwargs))


def in_float32(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """The result stays float32. A write into a half-precision tensor is left alone: its dtype is its maker's."""
    if writes_half(func, args, kwargs):
        return func(*args, **kwargs)
    if is_full() and (device := _device_of_half_weight(func, args, kwargs)):
        if func is nn.functional.linear and not kwargs and args[1].dim() == 2:
            return _linear_in_pieces(*args)
        with torch_function_off():
            args, kwargs = map_arguments(lambda x: x.cpu() if isinstance(x, torch.Tensor) else x, args, kwargs)
        result = in_float32(func, args, kwargs)
        with torch_function_off():
            return result.to(device)
    wide_func, wide_args, wide_kwargs = widened(func, args, kwargs)
    with full_float32():
        result = wide_func(*wide_args, **wide_kwargs)
    if call_name(func) in ("batch_norm", "instance_norm"):
        _keep_statistics(tensors_among(args, kwargs.values()), tensors_among(wide_args, wide_kwargs.values()))
    return result


def _linear_in_pieces(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """Only some rows of the weight are in float32 at a time."""
    with torch_function_off(), full_float32():
        x, rows = x.float(), max(1, piece_size() // weight.shape[1])
        result = torch.cat([nn.functional.linear(x, piece.float()) for piece in weight.split(rows)], -1)
        return result if bias is None else result.add_(bias)


def _device_of_half_weight(func: Any, args: Args, kwargs: Kwargs) -> torch.device | None:
    """If the call is a product with a weight that would have to be upcast on an accelerator."""
    if call_name(func) not in _PRODUCTS or "out" in kwargs:
        return None
    with torch_function_off():
        for tensor in tensors_among(args, kwargs.values()):
            is_weight = isinstance(base_or_self(tensor), nn.Parameter)
            if is_weight and tensor.dtype in HALF_DTYPES and not tensor.is_cpu:
                return tensor.device
    return None


def _keep_statistics(given: list[torch.Tensor], wide: list[torch.Tensor]) -> None:
    """A norm has updated the float32 copies of half-precision running statistics."""
    with torch_function_off():
        for tensor, copy in zip(given[1:], wide[1:], strict=True):
            if copy is not tensor and not isinstance(tensor, nn.Parameter) and not tensor.requires_grad:
                tensor.copy_(copy)


def narrowest(tensors: list[torch.Tensor]) -> torch.dtype | None:
    floats = [tensor.dtype for tensor in tensors if tensor.is_floating_point()]
    return min(floats, key=lambda dtype: dtype.itemsize, default=None)
