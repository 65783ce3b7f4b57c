"""What counts as the result of a run, and a small sample of it by which a later run can be recognised."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ..internals.dispatcher import unobserved
from ..internals.structures import all_tensors, named_tensors
from ..stats.ranges import has_plain_values

_SAMPLE = 4096


def outputs_in(output: Any) -> dict[str, torch.Tensor]:
    """Its tensors and numbers, by their place. Plain objects, such as caches, count only if there is nothing else."""
    found = dict(named_tensors(output, "output")) or dict(all_tensors(output, "output"))
    for name, number in named_tensors(output, "output", kind=(float, int, np.ndarray, np.generic)):
        if isinstance(number, int):
            if abs(number) < 2**63:
                found[name] = torch.tensor(number, device="cpu")
        elif isinstance(number, float) or number.dtype.kind in "fib":
            copy = np.array(number)  # Torch refuses negative strides.
            found[name] = torch.tensor(copy, dtype=torch.float64 if copy.dtype.kind == "f" else None, device="cpu")
    return found


def sample_of(outputs: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Evenly spaced elements of each dense output. They stay on its device, so that nothing waits for them."""
    with unobserved():
        return {
            name: tensor.detach().reshape(-1)[:: tensor.numel() // _SAMPLE | 1].clone()
            for name, tensor in outputs.items()
            if has_plain_values(tensor)
        }
