"""Torch's own operators, each with a sample and the reference that OpInfo has for it."""

import itertools
import warnings

import torch
from op_cases import alarms

import ampexplore as ax

# Here the check is right to speak. The test confirms each in plain torch.
TRUE_ALARMS = {}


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


def assert_no_false_alarm(names, device):
    """Gives how many operators were checked, and drew no alarm."""
    known, quiet, false = pairs(), 0, {}
    for name in names or known:
        check = checked(*known[name], device)
        found = {finding.check for finding in alarms(check)} if check is not None else set()
        quiet += check is not None and not found
        if found - TRUE_ALARMS.get(name, set()):
            false[name] = [finding.message for finding in alarms(check)]
    assert false == {}
    return quiet
