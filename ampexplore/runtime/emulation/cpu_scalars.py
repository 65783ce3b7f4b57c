"""How CUDA reads a tensor of no dimensions beside half precision: the CPU's in float32, and its own rounded."""

from __future__ import annotations

import sys

import torch

from ..internals import frames
from ..internals.compat import HALF_DTYPES
from ..internals.ops import Args, Kwargs, Op, tensors_among
from ..internals.storage import is_dense
from .host import is_host_scalar

# The positions at which each op does so. Elsewhere, as in a numerator or in `lerp`, CUDA rounds the number.
_POSITIONS = {
    name + suffix: positions
    for names, positions in (
        ("add sub rsub mul", (0, 1)),
        ("div _foreach_add _foreach_mul _foreach_div", (1,)),
    )
    for name in names.split()
    for suffix in ("", "_")
}


def half_beside_scalar(op: Op, args: Args, kwargs: Kwargs) -> torch.dtype | None:
    """The half-precision dtype of the other tensors, if the op has such a scalar and gives that dtype."""
    for position in _POSITIONS.get(op.base, ()):
        scalar = args[position]
        if not is_host_scalar(scalar) or scalar.is_complex():
            continue
        others = [tensor for tensor in tensors_among(args, kwargs.values()) if tensor is not scalar]
        dtypes = {tensor.dtype for tensor in others}
        # A tensor with dimensions decides the result's dtype. One without is promoted, and nothing is rounded.
        if len(dtypes) == 1 and all(is_dense(tensor) and tensor.dim() for tensor in others):
            dtype = dtypes.pop()
            return dtype if dtype in HALF_DTYPES else None
    return None


def with_device_scalar_rounded(op: Op, args: Args) -> Args:
    """Round a factor or a divisor of no dimensions that is on the device. The CPU's kernels keep it in float32."""
    if op.base not in ("mul", "mul_", "div", "div_"):
        return args
    tensor, scalar = args[:2]
    if not (isinstance(tensor, torch.Tensor) and isinstance(scalar, torch.Tensor) and tensor.dtype in HALF_DTYPES):
        return args
    if scalar.dim() or scalar.dtype is tensor.dtype or not is_dense(scalar) or is_host_scalar(scalar):
        return args
    is_promoted = scalar.is_complex() or (scalar.is_floating_point() and not tensor.dim())
    if is_promoted or _is_in_compiled_graph():
        return args
    return (tensor, scalar.to(tensor.dtype), *args[2:])


def _is_in_compiled_graph() -> bool:
    """Which tensors are the CPU's is not followed there, and inductor computes such a product in float32."""
    files = (frame.f_code.co_filename for frame in frames.outward(sys._getframe()))
    return any(
        file.startswith("<eval_with_key>") or frames.in_torch_file(file, "fx/", "_functorch/_aot") for file in files
    )
