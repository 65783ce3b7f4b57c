"""Reduces each row of a tensor to a few random projections, which keep the distances between rows."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

from ..internals.tf32 import without_tf32
from .distance import plain
from .masks import LEAST_MASK, masks_in

_PROJECTIONS = 8
_MOST_ROWS, _WIDEST = 2**16, 2**18
_CHUNK = 2**20  # Elements that are converted at a time.


class Projection(NamedTuple):
    """`masks` counts the elements that were taken for masks, and `minus_infs` those among them that are -inf."""

    rows: np.ndarray
    masks: int = 0
    minus_infs: int = 0


def project(tensor: torch.Tensor, axis: int = -1, exactly: bool = False, has_masks: bool = True) -> Projection:
    """One row of projections for each position off `axis`.

    Masks would drown all other elements, so they count as zero. Any other inf, and NaN, makes a row inf.
    """
    elements = plain(tensor)
    if tensor.is_complex():
        elements = elements.flatten(-2) if tensor.dim() else elements
    if not elements.numel():
        return Projection(np.zeros((0, _PROJECTIONS), np.float32))
    elements = elements.reshape(1) if elements.dim() == 0 else elements.movedim(axis, -1)
    if elements.shape[-1] > _WIDEST:
        elements = torch.nn.functional.pad(elements.reshape(-1), (0, -elements.numel() % 4096)).view(-1, 4096)
    rows = elements.reshape(-1, elements.shape[-1])
    is_wide = (exactly or rows.dtype is torch.float64) and rows.device.type != "mps"
    directions = _directions(rows.shape[1], rows.device, torch.float64 if is_wide else torch.float32)
    parts = rows.split(max(1, _CHUNK // rows.shape[1]))
    masks = minus_infs = 0
    with without_tf32():
        found = torch.cat([part.to(directions.dtype) @ directions for part in parts]).cpu().float().numpy()
        if has_masks and not np.abs(found).max() < LEAST_MASK / 8:
            rows = rows.to(directions.dtype)
            is_mask = masks_in(rows)
            masks, minus_infs = int(is_mask.sum()), int(rows.isneginf().sum())
            found = (rows.masked_fill(is_mask, 0) @ directions).cpu().float().numpy()
    if len(found) > _MOST_ROWS:
        found = _folded(found)
    if not np.isfinite(found).all():
        found[~np.isfinite(found).all(1)] = np.inf
    return Projection(found, masks, minus_infs)


@lru_cache(maxsize=32)
def _directions(width: int, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    """`RandomState` gives the same numbers on every machine, and a row padded with zeros keeps its projections."""
    drawn = np.random.RandomState(0).standard_normal((width, _PROJECTIONS)) / _PROJECTIONS**0.5
    return torch.from_numpy(drawn.astype(np.float32)).to(device, dtype)


def _folded(rows: np.ndarray) -> np.ndarray:
    """Sums of rows under random signs. They keep the distance between tensors of one shape."""
    padded = np.pad(rows, ((0, -len(rows) % _MOST_ROWS), (0, 0)))
    padded *= np.random.RandomState(1).choice(np.array([-1, 1], np.float32), (len(padded), 1))
    with np.errstate(all="ignore"):
        return padded.reshape(-1, _MOST_ROWS, _PROJECTIONS).sum(0)
