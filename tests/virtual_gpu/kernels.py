"""Gives ATen's ops a kernel for CUDA: the CPU's, except where CUDA's has another signature or result."""

import functools

import torch

from . import rnn_cells
from .library import library

aten = torch.ops.aten
registered = torch.library.Library("aten", "IMPL")


def softmax(op, x, dim, half_to_float):
    if half_to_float:
        x = x.float()
    return op.out(x, dim, False, out=torch.empty_like(x, memory_format=torch.contiguous_format))


def narrowed(grad, input_dtype):
    """The counterpart of `half_to_float`."""
    return grad.half() if (grad.dtype, input_dtype) == (torch.float32, torch.float16) else grad


def softmax_backward(grad, output, dim, input_dtype):
    result = torch.empty_like(grad, memory_format=torch.contiguous_format)
    return narrowed(aten._softmax_backward_data.out(grad, output, dim, grad.dtype, grad_input=result), input_dtype)


def log_softmax_backward(grad, output, dim, input_dtype):
    result = torch.empty_like(grad, memory_format=torch.contiguous_format)
    return narrowed(aten._log_softmax_backward_data.out(grad, output, dim, grad.dtype, out=result), input_dtype)


OWN = {
    "_softmax": functools.partial(softmax, aten._softmax),
    "_log_softmax": functools.partial(softmax, aten._log_softmax),
    "_softmax_backward_data": softmax_backward,
    "_log_softmax_backward_data": log_softmax_backward,
    "record_stream": lambda x, stream: None,
    "_use_cudnn_ctc_loss": lambda *args: False,
    "_use_cudnn_ctc_loss.Tensor": lambda *args: False,
    "_use_miopen_ctc_loss": lambda *args: False,
    "_use_miopen_ctc_loss.Tensor": lambda *args: False,
    **rnn_cells.KERNELS,
}
# Composite ops that call ops on autocast's lists. They keep torch's kernel, since autocast is off within the CPU's.
OPENED = "ldexp linalg_pinv mvlgamma _safe_softmax _unsafe_index_put _unsafe_masked_index_put_accumulate".split()


def as_one_kernel(kernel, *args, **kwargs):
    """Neither autocast nor a mode sees the ops that a kernel is written in."""
    hidden = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCUDA).add(torch._C.DispatchKey.Python)
    with torch._C.DisableTorchFunction(), torch._C._ExcludeDispatchKeyGuard(hidden):
        return kernel(*args, **kwargs)


def runs_on_host(name):
    """Whether the op gets the CPU's kernel. Views, and composite ops that choose a device, need no kernel."""
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, f"aten::{name}")
    packet, _, overload = name.partition(".")
    if name in OWN or packet in OPENED or has("CUDA") or {"pin", "pinned"} & set(name.split("_")):
        return False
    if has("CPU"):
        return True
    if not has("CompositeExplicitAutograd") and not has("CompositeExplicitAutogradNonFunctional"):
        return False
    schema = torch._C._get_schema(f"aten::{packet}", overload)
    is_view = any(result.alias_info and not result.alias_info.is_write for result in schema.returns)
    return not is_view and not any("Device" in str(argument.type) for argument in schema.arguments)


def install():
    for name, kernel in OWN.items():
        registered.impl(name, functools.partial(as_one_kernel, kernel), "CUDA")
    for qualified in torch._C._dispatch_get_all_op_names():
        space, _, name = qualified.partition("::")
        if space == "aten" and runs_on_host(name):
            library.install_kernel(name.encode())
