"""Half-precision and TF32 kernels as a GPU has them, made of the CPU's float32 ones."""

from __future__ import annotations

from typing import Any

import torch

from ...model.op_names import ADDING_PRODUCTS, HALF_SUMS_OF_CPU, MATRIX_KERNELS, PLAIN_PRODUCTS
from ..internals.compat import HALF_DTYPES
from ..internals.dispatcher import key_set, keys_off
from ..internals.fakes import FakeTensor
from ..internals.ops import Args, Kwargs, Op, tensors_among, tensors_at
from ..internals.storage import is_dense
from ..internals.tf32 import without_tf32
from .cpu_scalars import half_beside_scalar, with_device_scalar_rounded
from .math_modes import math_mode

_AUTOCAST_CPU = key_set("AutocastCPU")
# CUDA has half-precision kernels for these and the CPU has none.
_MISSING_KERNELS = frozenset(
    """avg_pool3d avg_pool3d_backward _upsample_bilinear2d_aa _upsample_bilinear2d_aa_backward round polygamma
    multi_margin_loss multi_margin_loss_backward multilabel_margin_loss_forward multilabel_margin_loss_backward
    trace""".split()
)
# CUDA's kernels keep these ops' scalars in float32, where some of the CPU's round them to half precision or refuse
# them. Comparisons, fills, `where` and `pow` round theirs on CUDA too.
_SCALAR_KERNELS = frozenset(
    prefix + name + suffix
    for prefix, names in (
        ("", "add sub rsub clamp clamp_min clamp_max hardtanh hardtanh_backward lerp"),
        ("_foreach_", "add sub mul div clamp_min clamp_max maximum minimum lerp"),
    )
    for name in names.split()
    for suffix in ("", "_")
)
_PRODUCTS = MATRIX_KERNELS | {f"{name}_" for name in ADDING_PRODUCTS}
_TOUCHED = _PRODUCTS | _MISSING_KERNELS | _SCALAR_KERNELS
_SOFTMAX_KERNELS = frozenset(
    f"aten.{name}{suffix}.default" for name in ("_softmax", "_log_softmax") for suffix in ("", "_backward_data")
)
_ACCUMULATING = frozenset(f"aten.{name}.default" for name in PLAIN_PRODUCTS)
_LARGE = 2**23  # Elements. From here on, a float32 copy costs fresh pages from the system each time.
_BLOCK = 2**21
_DEPTH = 16  # How many products one instruction of a tensor core adds up.


def run_like_tensor_cores(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """Run an op. Matmuls, convolutions and arithmetic with a scalar are computed in float32 and rounded once."""
    base = op.base
    if half := half_beside_scalar(op, args, kwargs):
        return _in_float32(op, args, kwargs, half)
    args = with_device_scalar_rounded(op, args)
    if op.name in _SOFTMAX_KERNELS:
        return _softmax(op, *args)
    if sums_in_half(op, args):
        return summed_in_float32(op, args, kwargs)
    if base not in _TOUCHED or (base in _SCALAR_KERNELS and not any(map(_is_scalar, (*args, *kwargs.values())))):
        return op.run(*args, **kwargs)
    tensors = tensors_among(args, kwargs.values())
    dtypes = {tensor.dtype for tensor in tensors if base not in _MISSING_KERNELS or tensor.is_floating_point()}
    if len(dtypes) != 1 or "dtype" in op.name or isinstance(tensors[0], FakeTensor):
        return op.run(*args, **kwargs)
    dtype, mode = dtypes.pop(), math_mode(op, args)
    if not (dtype in HALF_DTYPES or mode):
        return op.run(*args, **kwargs)
    if (mode or op.writes or base in _SCALAR_KERNELS) and not all(map(is_dense, tensors)):
        return op.run(*args, **kwargs)
    if base not in _PRODUCTS:
        return _in_float32(op, args, kwargs, dtype)
    # oneDNN has a reduced precision of its own, which `set_float32_matmul_precision` also turns on.
    with keys_off(_AUTOCAST_CPU), without_tf32(("mkldnn",)):
        if mode == "tf32":
            factors = _factors(op)
            return op.run(*(_to_tf32(arg) if at in factors else arg for at, arg in enumerate(args)), **kwargs)
        if mode and op.name in _ACCUMULATING and _can_multiply(*args[-2:]):
            return _accumulated_in_half(args, kwargs)
        if op.name == "aten.mm.default" and _is_large(*tensors):
            return _product_in_blocks(*tensors)
        return _in_float32(op, args, kwargs, dtype)


def _softmax(op: Op, first: torch.Tensor, *rest: Any) -> torch.Tensor:
    """CUDA's kernel can take float16 and give float32, and its backward the reverse. The CPU's refuse to."""
    *middle, last = rest
    if last is True and first.dtype is torch.float16:  # `half_to_float`
        return op.run(first.float(), *middle, False)
    if last is torch.float16 and first.dtype is torch.float32:  # The dtype of forward's input.
        return op.run(first, *middle, torch.float32).half()
    return op.run(first, *rest)


def sums_in_half(op: Op, args: Args) -> bool:
    """Whether the CPU's kernel would round a sum after each row, where CUDA's keeps it in float32."""
    return op.base in HALF_SUMS_OF_CPU and args[0].dtype in HALF_DTYPES and not isinstance(args[0], FakeTensor)


def summed_in_float32(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """Run one of `HALF_SUMS_OF_CPU` as CUDA does."""
    if op.base == "native_layer_norm_backward":
        return _layer_norm_backward(op, args)
    return _in_float32(op, args, kwargs, args[0].dtype)


def _layer_norm_backward(op: Op, args: Args) -> tuple[torch.Tensor | None, ...]:
    """Each gradient gets the dtype of its operand, since the weights may be wider than the input."""
    gradients = op.run(*(arg.float() if isinstance(arg, torch.Tensor) else arg for arg in args))
    operands = args[1], args[5], args[6]
    pairs = zip(gradients, operands, strict=True)
    return tuple(None if gradient is None else gradient.to(operand.dtype) for gradient, operand in pairs)


def _is_scalar(arg: Any) -> bool:
    return isinstance(arg[0] if isinstance(arg, list) and arg else arg, (int, float))


def _in_float32(op: Op, args: Args, kwargs: Kwargs, half: torch.dtype) -> Any:
    def converted(item: Any, source: torch.dtype, target: torch.dtype) -> Any:
        if isinstance(item, (list, tuple)):
            return type(item)(converted(part, source, target) for part in item)
        return item.to(target) if getattr(item, "dtype", None) is source else item

    wide_args = converted(args, half, torch.float32)
    wide_kwargs = {name: converted(item, half, torch.float32) for name, item in kwargs.items()}
    with keys_off(_AUTOCAST_CPU):
        result = op.run(*wide_args, **wide_kwargs)
    if not op.writes:
        return converted(result, torch.float32, half)
    targets = tensors_at(op.writes, args, kwargs)
    for target, wide in zip(targets, tensors_at(op.writes, wide_args, wide_kwargs), strict=True):
        (target if target.shape == wide.shape else target.resize_(wide.shape)).copy_(wide)
    if result is None:
        return None
    return targets[0] if isinstance(result, torch.Tensor) else tuple(targets)


def _factors(op: Op) -> tuple[int, ...]:
    """The positions of the operands that are multiplied. A bias is added in float32."""
    if op.base == "convolution_backward":
        return 0, 1, 2
    return (1, 2) if "add" in op.base else (0, 1)


def _to_tf32(tensor: torch.Tensor) -> torch.Tensor:
    """The nearest number with 10 bits of mantissa, with ties away from zero."""
    values = tensor.resolve_neg()
    rounded = (values.view(torch.int32) + 0x1000).bitwise_and_(-0x2000).view(torch.float32)
    return torch.where(values.isnan(), values, rounded)


def _can_multiply(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.dim() == b.dim() > 1 and a.shape[:-2] == b.shape[:-2] and a.size(-1) == b.size(-2) > 0


def _accumulated_in_half(args: Args, kwargs: Kwargs) -> torch.Tensor:
    *bias, a, b = args
    total = a.new_zeros(*a.shape[:-1], b.size(-1))
    for left, right in zip(a.split(_DEPTH, -1), b.split(_DEPTH, -2), strict=True):
        total = (left.float() @ right.float()).add_(total).half()
    result = total.float() * kwargs.get("alpha", 1)
    if bias and (beta := kwargs.get("beta", 1)):
        result.add_(bias[0], alpha=beta)
    return result.half()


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
