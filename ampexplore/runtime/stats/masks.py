"""Tells masks from results. A mask is no error, and would drown all other elements of its tensor."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import torch

# Code masks with -inf, with the least value of the dtype at hand, and with the likes of -1e4 and -1e9.
LEAST_MASK, MASK_IN_HALF, MASK_IN_FLOAT32 = 9e3, 6e4, 1e30
_FLOAT16_MAX = torch.finfo(torch.float16).max
_BEYOND_RESULTS = 1e8  # Between float16's end and this, a value is more often one that float16 would overflow on.


class Background(NamedTuple):
    """Of a tensor's elements that are too small for a mask: whether there are any, and the largest magnitude."""

    exists: torch.Tensor
    largest: torch.Tensor


def background_of(pieces: Iterable[torch.Tensor]) -> Background:
    """Of a float32 or float64 tensor, which is given in pieces."""
    exists, largest = [], []
    for piece in pieces:
        is_deep = piece < -LEAST_MASK
        exists.append(~is_deep.all())
        largest.append(piece.masked_fill(is_deep, 0).nan_to_num_(0, 0, 0).abs_().max())
    return Background(torch.stack(exists).any(), torch.stack(largest).max())


def masks_in(tensor: torch.Tensor, background: Background | None = None) -> torch.Tensor:
    """Of a float32 or float64 tensor. A finite mask is far below all other elements, and of a size that people use.

    For a piece of a tensor, give the `background` of the whole. Nothing here waits for a device.
    """
    depth = -tensor
    is_deep = depth > LEAST_MASK
    if background is None:
        if tensor.numel() < 2:
            return depth > MASK_IN_FLOAT32
        background = background_of([tensor])
    exponent = depth.log10()
    is_usual = ((exponent - exponent.round()).abs() < 0.003) | (depth == _FLOAT16_MAX)
    is_usual |= background.exists & ((depth < 1.01 * _FLOAT16_MAX) | (depth > _BEYOND_RESULTS))
    return (depth > MASK_IN_FLOAT32) | (is_deep & is_usual & (depth > 10 * background.largest))
