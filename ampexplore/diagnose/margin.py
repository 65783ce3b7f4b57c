"""Tells which calls would leave their format's range if the values that they work on were some times as large."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from ..model.thresholds import LEAST_MASK
from ..rerun.upcast import targets
from ..runtime.internals.compat import HALF_DTYPES
from ..runtime.internals.dispatcher import unobserved
from ..runtime.internals.ops import Args, Kwargs, tensors_among
from ..runtime.stats.distance import extreme, plain

_MASK_TOLERANCE = 0.05


class Margin:
    """Watches the calls of one run for values that are within `factor` of their format's limit.

    A mask's constant is meant to be huge and does not grow, so it is followed from call to call and left out.
    `analysis/masks.py` cannot tell that here: it knows only the captured batch, and only as far as the capture ran.
    """

    def __init__(self, factor: float) -> None:
        self._factor = factor
        self._masks = WeakIdKeyDictionary()  # The constant that each masked tensor holds.

    def is_exceeded(self, func: Any, args: Args, kwargs: Kwargs, result: Any) -> bool:
        """Whether a call lacks the margin, in a half-precision result or an operand that it converts to half."""
        with unobserved():
            operands = _floats(tensors_among(args, kwargs.values()))
            results = _floats(tensors_among([result], targets(func, args, kwargs)))
            self._follow_masks([*args, *kwargs.values()], operands, results)
            halves = [tensor for tensor in results if tensor.dtype in HALF_DTYPES]
            if not halves:
                return False
            limit = torch.finfo(halves[0].dtype).max
            # Weights stay as they are, and what is out of range already is judged by the run's results.
            lowered = (t for t in operands if t.dtype is torch.float32 and t.dim() and not isinstance(t, nn.Parameter))
            return any(limit / self._factor < self._size(tensor, limit) <= limit for tensor in (*halves, *lowered))

    def _size(self, tensor: torch.Tensor, limit: float) -> float:
        """The largest magnitude in a tensor. If that is near the `limit`, masks are left out of it."""
        size = extreme(tensor)
        if size * self._factor <= limit:
            return size
        values = plain(tensor)
        mask = self._constant_in(tensor) or -math.inf
        return extreme(values.where(values.isfinite() & (values > mask * (1 - _MASK_TOLERANCE)), 0))

    def _follow_masks(self, given: list[Any], operands: list[torch.Tensor], results: list[torch.Tensor]) -> None:
        """Note each result whose least value is the constant of a mask that the call was given."""
        constants = [item for item in given if type(item) in (int, float) and -math.inf < item <= -LEAST_MASK]
        constants += filter(None, map(self._constant_in, operands))
        for tensor in results if constants else ():
            values = plain(tensor)
            low = values.where(values.isfinite(), 0).min().item()
            if any(math.isclose(low, constant, rel_tol=_MASK_TOLERANCE) for constant in constants):
                self._masks[tensor] = low

    def _constant_in(self, tensor: torch.Tensor) -> float | None:
        """The constant of a tensor's mask. One that was made elsewhere holds nothing but zeros and its constant."""
        if tensor in self._masks or isinstance(tensor, nn.Parameter):
            return self._masks.get(tensor)
        values = plain(tensor)
        low, high = (bound.item() for bound in torch.aminmax(values))
        is_mask = (high == 0 or not tensor.dim()) and low <= -LEAST_MASK and ((values == 0) | (values == low)).all()
        return low if is_mask else None


def _floats(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return [tensor for tensor in tensors if tensor.is_floating_point() and tensor.itemsize > 1 and tensor.numel()]
