"""OpInfo's samples have the same dtypes and errors under the device's autocast and under its imitation."""

import functools
import itertools

import opinfo
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from .checks import Check, Skip, first_line, name_of

# Which of the float32 operands, by their index, come in half precision.
MIXES = {"none": lambda i: False, "all": lambda i: True, "first": lambda i: i == 0, "rest": lambda i: i > 0}
SMALL_STRIDE = 8


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def operands(sample):
    return (sample.input, *sample.args), sample.kwargs


def floats(sample):
    return sum(tensor.dtype is torch.float32 for tensor in tensors(operands(sample)))


def richest(op):
    """The samples with the most operands to mix. Empty tensors never reach a kernel."""
    usable = [
        sample
        for sample in opinfo.samples(op, 60, requires_grad=op.supports_autograd)
        if all(tensor.numel() and tensor.layout is torch.strided for tensor in tensors(operands(sample)))
    ]
    usable.sort(key=lambda sample: (-floats(sample), -min(getattr(sample.input, "ndim", 0), 2)))
    return usable[: 2 if op.name.startswith("nn.") else 1]


def without_phase(result):
    """The backward of `eig` refuses a loss that depends on the phase, and checks that only where no mode observes."""
    return result.abs() if result.dtype in (torch.complex64, torch.complex128) else result


def outcome(op, sample, half, mix, device):
    index = itertools.count()

    def moved(tensor):
        dtype = half if tensor.dtype is torch.float32 and MIXES[mix](next(index)) else tensor.dtype
        return tensor.detach().to(device, dtype, copy=True).requires_grad_(tensor.requires_grad)

    args, kwargs = tree_map_only(torch.Tensor, moved, operands(sample))
    if op.name == "tensor_split":  # Torch wants its indices on the CPU.
        args = (args[0], *(arg.tolist() if isinstance(arg, torch.Tensor) else arg for arg in args[1:]))
    row = {}
    try:
        with torch.autocast(device, half):
            results = tensors(op.op(*args, **kwargs | ({"device": device} if "device" in kwargs else {})))
        row["dtypes"] = " ".join(name_of(result.dtype) for result in results)
        if roots := [without_phase(result) for result in results if result.requires_grad]:
            torch.autograd.backward(roots, [torch.ones_like(root) for root in roots])
    except Exception as error:
        row |= {"raises": "backward" if row else "forward", "said": first_line(error)}
    if device == "cuda":
        torch.cuda.synchronize()  # A device-side assert is a failure of this op, and not of the next.
    return row


def outcomes(op, side):
    if not (samples := richest(op)):
        raise Skip("it has no dense sample with elements")
    given = [" ".join(f"{name_of(t.dtype)}{list(t.shape)}" for t in tensors(operands(one))) for one in samples]

    def sweep():
        return {
            f"{at} {name_of(half)} {mix}": outcome(op, sample, half, mix, side.device)
            for at, sample in enumerate(samples)
            for half in (torch.float16, torch.bfloat16)
            for mix in list(MIXES)[: 4 if floats(sample) > 1 else 1 + floats(sample)]
        }

    return {"given": given, **side.run(sweep)}


def checks(target):
    # Jiterator's ops exist only on CUDA, and the samples of `to` name a device.
    chosen = [op for op in opinfo.operators() if not op.name.startswith("jiterator") and op.name != "to"]
    if target == "cpu":
        chosen = [op for at, op in enumerate(chosen) if at % SMALL_STRIDE == 0 or op.name == "softmax"]
    return [Check(op.full_name, functools.partial(outcomes, op), compared=True) for op in chosen]
