"""Looks at the tensors within `vmap`, `grad` and their kin from outside."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from .compat import C


@contextmanager
def outside_transforms() -> Iterator[None]:
    """Within the block, ops on unwrapped tensors give unwrapped tensors."""
    with C.DisableTorchFunction(), C._DisableFuncTorch() if C._are_functorch_transforms_active() else nullcontext():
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
