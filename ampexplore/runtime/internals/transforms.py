"""Looks at the tensors within `vmap`, `grad` and their kin from outside."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from .compat import C
from .lookup import private

# Whether a tensor is a transform's wrapper around another.
is_wrapped = private("torch._C._functorch.is_functorch_wrapped_tensor")
# Whether it is one of the older `vmap`, which `is_grads_batched` still uses.
is_legacy_batched = private("torch._C._functorch.is_legacy_batchedtensor")
# Whether ops pass through a transform now.
are_transforms_active = private("torch._C._are_functorch_transforms_active")


def is_in_transform() -> bool:
    """Whether the running code was called by a transform, even if ops skip it for the moment."""
    return C._functorch.peek_interpreter_stack() is not None


def transforms_off() -> AbstractContextManager[Any]:
    """Ops skip the transforms from this call on, to the end of the block."""
    return C._DisableFuncTorch() if are_transforms_active() else nullcontext()


@contextmanager
def outside_transforms() -> Iterator[None]:
    """Within the block, ops on unwrapped tensors give unwrapped tensors."""
    with C.DisableTorchFunction(), transforms_off():
        yield


def unwrapped(tensor: torch.Tensor) -> tuple[torch.Tensor, list[int]]:
    """The tensor that holds the values of all samples, and the order of its axes that puts the mapped ones first."""
    mapped: list[int] = []
    own = list(range(tensor.dim()))
    while C._functorch.is_functorch_wrapped_tensor(tensor):
        if C._functorch.is_batchedtensor(tensor):
            new = C._functorch.maybe_get_bdim(tensor)
            own = [axis + (axis >= new) for axis in own]
            mapped = [new, *(axis + (axis >= new) for axis in mapped)]
        tensor = C._functorch.get_unwrapped(tensor)
    return tensor, mapped + own
