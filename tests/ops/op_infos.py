"""Torch's own operators, each with a sample and the reference that OpInfo has for it."""

import itertools
import warnings

import torch
from op_cases import alarms

import ampexplore as ax

# These are left out, with the reason.
LEFT_OUT = {
    "as_strided as_strided_copy as_strided_scatter": "their results depend on the layout by design",
    "constant_pad_nd diagonal_scatter": "the gradient of their reference is wrong",
    "normal": "torch gives it a gradient of zero on purpose",
    "native_group_norm": "the CPU's kernel truly misreads a strided weight",
    "nn.functional.nll_loss": "its backward truly raises on a transposed input",
    "linalg.vector_norm norm": "their backward truly overflows in float16",
    "std_mean": "its backward truly loses digits in float16, for large values",
    "special.i1e": "its backward truly lacks a kernel for half precision",
    "_conversions.polar": "its gradient is truly wrong for a magnitude of zero or less",
}


def pairs():
    """By name: the OpInfo of the operator, and its reference from `torch._refs`."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from torch.testing._internal.common_methods_invocations import python_ref_db
    found = {}
    for info in python_ref_db:
        if "empty" not in info.name and torch.float32 in info.supported_dtypes("cpu"):
            found.setdefault(info.name.removeprefix("_refs."), (info.torch_opinfo, info.op))
    return found


def checked(operator, reference, device):
    """The check on the largest of the operator's small samples, or None if it has none."""
    torch.manual_seed(0)
    drawn = operator.sample_inputs(device, torch.float32, requires_grad=operator.supports_autograd)
    samples = [one for one in itertools.islice(drawn, 40) if isinstance(one.input, torch.Tensor)]
    samples = [one for one in samples if 0 < one.input.numel() <= 2000]
    if not samples:
        return None
    sample = max(samples, key=lambda one: one.input.numel())
    return ax.check_op(operator.op, (sample.input, *sample.args), sample.kwargs, reference=reference, compiled=False)


def assert_no_false_alarm(device, every=1):
    """Check each operator, or only one of `every` so many, and give their number."""
    known, left_out = pairs(), " ".join(LEFT_OUT).split()
    checks = {name: checked(*known[name], device) for name in list(known)[::every] if name not in left_out}
    checks = {name: check for name, check in checks.items() if check is not None}
    alarmed = {name: [one.message for one in alarms(check)] for name, check in checks.items() if not check.ok}
    assert not alarmed, alarmed
    return len(checks)
