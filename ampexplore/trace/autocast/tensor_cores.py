"""Half-precision kernels as a GPU has them, made of the CPU's float32 ones."""

from __future__ import annotations

from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor

from ...model.op_names import MATRIX_KERNELS
from ..compat import HALF_DTYPES, C, is_dense, key_set
from ..ops import Args, Kwargs, Op, tensors_among

_AUTOCAST_CPU = key_set("AutocastCPU")
# CUDA has half-precision kernels for these and the CPU has none.
_MISSING_KERNELS = frozenset(
    """avg_pool3d avg_pool3d_backward _upsample_bilinear2d_aa _upsample_bilinear2d_aa_backward round polygamma
    multi_margin_loss multi_margin_loss_backward multilabel_margin_loss_forward multilabel_margin_loss_backward
    trace""".split()
)
_WIDENED_KERNELS = MATRIX_KERNELS | _MISSING_KERNELS
_LARGE = 2**23  # Elements. From here on, a float32 copy costs fresh pages from the system each time.
_BLOCK = 2**21


def run_like_tensor_cores(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """Run an op; a half-precision matmul or convolution is computed in float32 and rounded once."""
    if op.base not in _WIDENED_KERNELS:
        return op.overload(*args, **kwargs)
    tensors = tensors_among(args)
    dtypes = {tensor.dtype for tensor in tensors if op.base in MATRIX_KERNELS or tensor.is_floating_point()}
    is_half = len(dtypes) == 1 and (half := dtypes.pop()) in HALF_DTYPES
    if not is_half or op.writes or "dtype" in op.name or isinstance(tensors[0], FakeTensor):
        return op.overload(*args, **kwargs)
    with C._ExcludeDispatchKeyGuard(_AUTOCAST_CPU):
        if op.name == "aten.mm.default" and _is_large(*tensors):
            return _product_in_blocks(*tensors)
        result = op.overload(*(a.float() if getattr(a, "dtype", None) is half else a for a in args), **kwargs)
    if isinstance(result, torch.Tensor):
        return result.to(half)
    return tuple(None if part is None else part.to(half) for part in result)


def _is_large(a: torch.Tensor, b: torch.Tensor) -> bool:
    fits = a.dim() == b.dim() == 2 and a.size(1) == b.size(0) and all(is_dense(t) and t.is_cpu for t in (a, b))
    return fits and a.size(1) > 0 and max(a.numel(), b.numel(), a.size(0) * b.size(1)) >= _LARGE


def _product_in_blocks(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Splits the longest of the three dimensions, such as a vocabulary."""
    (rows, inner), columns = a.shape, b.size(1)
    _, middle, longest = sorted((rows, inner, columns))
    step = max(_BLOCK // max(middle, 1), 1024)
    blocks = [slice(start, start + step) for start in range(0, longest, step)]
    if longest == inner:
        total = a.new_zeros(rows, columns, dtype=torch.float32)
        for block in blocks:
            total.addmm_(a[:, block].float(), b[block].float())
        return total.to(a.dtype)
    result = a.new_empty(rows, columns)
    whole = (b if longest == rows else a).float()
    for block in blocks:
        if longest == rows:
            result[block] = a[block].float().mm(whole)
        else:
            result[:, block] = whole.mm(b[:, block].float())
    return result
