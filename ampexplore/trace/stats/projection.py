"""Reduces each row of a tensor to a few random projections, which keep the distances between rows."""

from __future__ import annotations

from functools import lru_cache

import numpy as np
import torch

from ..internals.tf32 import without_tf32
from .distance import plain

_PROJECTIONS = 8
_MOST_ROWS, _WIDEST = 2**16, 2**18
_CHUNK = 2**20  # Elements that are converted at a time.
_LEAST_MASK = 9e3  # Code also masks with -1e4 and -1e9, which would drown all other elements.


def project(tensor: torch.Tensor, axis: int = -1, exactly: bool = False) -> np.ndarray:
    """One row of projections for each position off `axis`. Masks count as zero, and NaN or +inf makes a row inf."""
    elements = plain(tensor)
    if tensor.is_complex():
        elements = elements.flatten(-2) if tensor.dim() else elements
    if not elements.numel():
        return np.zeros((0, _PROJECTIONS), np.float32)
    elements = elements.reshape(1) if elements.dim() == 0 else elements.movedim(axis, -1)
    if elements.shape[-1] > _WIDEST:
        elements = torch.nn.functional.pad(elements.reshape(-1), (0, -elements.numel() % 4096)).view(-1, 4096)
    rows = elements.reshape(-1, elements.shape[-1])
    is_wide = (exactly or rows.dtype is torch.float64) and rows.device.type != "mps"
    directions = _directions(rows.shape[1], rows.device, torch.float64 if is_wide else torch.float32)
    parts = rows.split(max(1, _CHUNK // rows.shape[1]))
    with without_tf32():
        found = torch.cat([part.to(directions.dtype) @ directions for part in parts]).cpu().float().numpy()
        if not np.abs(found).max() < _LEAST_MASK / 8:
            found = (_without_masks(rows.to(directions.dtype)) @ directions).cpu().float().numpy()
    if len(found) > _MOST_ROWS:
        found = _folded(found)
    if not np.isfinite(found).all():
        found[~np.isfinite(found).all(1)] = np.inf
    return found


@lru_cache(maxsize=32)
def _directions(width: int, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    """`RandomState` gives the same numbers on every machine, and a row padded with zeros keeps its projections."""
    drawn = np.random.RandomState(0).standard_normal((width, _PROJECTIONS)) / _PROJECTIONS**0.5
    return torch.from_numpy(drawn.astype(np.float32)).to(device, dtype)


def _without_masks(rows: torch.Tensor) -> torch.Tensor:
    finite = rows.nan_to_num(0, 0, 0)
    low, high = (bound.item() for bound in torch.aminmax(finite))
    is_mask = rows == -torch.inf
    if low < -_LEAST_MASK and high < -low / 10:
        is_mask |= rows < -_LEAST_MASK
    return rows.masked_fill(is_mask, 0)


def _folded(rows: np.ndarray) -> np.ndarray:
    """Sums of rows under random signs. They keep the distance between tensors of one shape."""
    padded = np.pad(rows, ((0, -len(rows) % _MOST_ROWS), (0, 0)))
    padded *= np.random.RandomState(1).choice(np.array([-1, 1], np.float32), (len(padded), 1))
    with np.errstate(all="ignore"):
        return padded.reshape(-1, _MOST_ROWS, _PROJECTIONS).sum(0)
