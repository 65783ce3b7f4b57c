"""Whether CUDA, real or imitated, runs an op in TF32 or with float16 accumulation."""

from __future__ import annotations

import torch

from ...model.graph import MathMode
from ...model.op_names import TF32_SETTINGS
from ..internals.kernels import allows_fp16_accumulation, is_cudnn_enabled
from ..internals.ops import Args, Op, tensors_among
from ..internals.tf32 import allows_tf32
from . import emulated_devices


def is_on_cuda(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda or ("cuda" in emulated_devices and tensor.is_cpu)


def math_mode(op: Op, args: Args) -> MathMode | None:
    """The mode that CUDA, real or imitated, may run this op in now."""
    if (kind := TF32_SETTINGS.get(op.base)) is None:
        return None
    tensors = tensors_among(args)
    if not is_on_cuda(first := tensors[0]) or first.layout is not torch.strided:
        return None
    if first.dtype is torch.float16:
        return "fp16_accumulation" if kind == "matmul" and allows_fp16_accumulation() else None
    if first.dtype is not torch.float32:
        return None
    if kind == "conv":
        weight = tensors[2 if op.base.endswith("backward") else 1]
        groups = args[9 if op.base.endswith("backward") else 8]
        if groups > 1 and weight.shape[1:2] == (1,):  # Depthwise convolutions have a kernel of torch's own.
            return None
        kind = "conv" if is_cudnn_enabled() else "matmul"
    return "tf32" if allows_tf32(kind) else None
