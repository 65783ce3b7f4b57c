"""Applies a device's dropout to a tensor on the host, with no more of the device's memory than the step took."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F

from ..runtime.internals.modes import torch_function_off
from ..runtime.internals.ops import Args, Kwargs
from .converted_call import CallPlace

_DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d)


def is_dropout(func: Any, args: Args, kwargs: Kwargs) -> bool:
    """A torch function mode gets these with the tensor first, and the rest by name."""
    return any(func is dropout for dropout in _DROPOUTS) and len(args) == 1 and 0 < kwargs.get("p", 0) < 1


def dropout_on_host(func: Any, args: Args, kwargs: Kwargs, drawn_at: CallPlace) -> torch.Tensor:
    """The device draws its mask for a tensor of ones in the captured dtype."""
    (tensor,) = args
    with torch_function_off():
        with torch.no_grad():
            ones = torch.ones_like(tensor, device=drawn_at.device, dtype=drawn_at.dtype)
            is_kept = func(ones, **kwargs).cpu() != 0
        factors = is_kept.to(tensor.dtype).div_(1 - kwargs["p"]) if kwargs.get("training", True) else 1
        return tensor.mul_(factors) if kwargs.get("inplace") else tensor * factors
