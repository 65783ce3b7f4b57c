"""Tells masks from results, where neither of two runs is the other's reference."""

from __future__ import annotations

import torch

from .distance import MASK_IN_FLOAT32, Distance, at_least_float32, distance, extreme, plain, squares

LEAST_MASK = 9e3  # Besides -inf and a dtype's least value, code masks with the likes of -1e4 and -1e9.
_FLOAT16_MAX = torch.finfo(torch.float16).max
_BEYOND_RESULTS = 1e8  # Between float16's end and this, a value is more often one that float16 would overflow on.


def masks_in(tensor: torch.Tensor) -> torch.Tensor:
    """Which elements are masks. A finite one is far below all others, and has a size that people mask with."""
    depth = -at_least_float32(tensor)
    is_deep = depth > LEAST_MASK
    exponent = depth.log10()
    is_usual = ((exponent - exponent.round()).abs() < 0.003) | (depth == _FLOAT16_MAX)
    if not is_deep.all():
        is_usual |= (depth < 1.01 * _FLOAT16_MAX) | (depth > _BEYOND_RESULTS)
    rest = extreme(depth.masked_fill(is_deep, 0).nan_to_num_(0, 0, 0))
    return (depth > MASK_IN_FLOAT32) | (is_deep & is_usual & (depth > 10 * rest) & (tensor.numel() > 1))


def mutual_distance(x: torch.Tensor, y: torch.Tensor) -> Distance:
    """Relative to `x`. Masks on both sides are equal, and so is the same inf or NaN."""
    x, y = plain(x), plain(y).to(x.device)
    if extreme(x) < LEAST_MASK and extreme(y) < LEAST_MASK:
        return distance(y, x)
    x, y = at_least_float32(x), at_least_float32(y)
    is_mask = masks_in(x) & masks_in(y)
    apart = squares((y - x).masked_fill_(is_mask | (x == y) | (x.isnan() & y.isnan()), 0))
    return Distance(apart if apart >= 0 else torch.inf, squares(x.masked_fill(is_mask | ~x.isfinite(), 0)))
