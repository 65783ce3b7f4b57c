"""Fake tensors, which have a dtype, a shape and a device but no values, and the other stand-ins that tracing uses."""

from __future__ import annotations

from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode

from .compat import C
from .lookup import find, private

FunctionalTensor = private("torch._subclasses.functional_tensor.FunctionalTensor")
# Within this block, new tensors are real.
fake_mode_off = private("torch._subclasses.fake_tensor.unset_fake_temporarily")


def active_fake_mode() -> FakeTensorMode | None:
    return C._get_dispatch_mode(C._TorchDispatchModeKey.FAKE)


def is_functionalizing() -> bool:
    """Whether AOTAutograd is tracing, and turns ops that write into ops that do not."""
    return C._get_dispatch_mode(C._TorchDispatchModeKey.FUNCTIONAL) is not None


def functional_mode_type() -> type:
    """The class of the mode that does so."""
    return find("torch._subclasses.functional_tensor.FunctionalTensorMode")
