"""Reduces each row of a tensor to a few random projections, which keep the distances between rows."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
import torch

from ...analysis.masks import NO_MASK
from ..internals.tf32 import without_tf32
from ..memory import host
from ..memory.room import piece_size
from .distance import Later, plain

_PROJECTIONS = 8
_MOST_ROWS, _WIDEST, _FOLDED_WIDTH = 2**16, 2**18, 2**12
_CHUNK = 2**20  # Elements that are converted at a time.


class Projection(NamedTuple):
    """`masks` counts the elements that were taken for masks, and `minus_infs` those among them that are -inf."""

    rows: np.ndarray
    masks: int = 0
    minus_infs: int = 0


def project(tensor: torch.Tensor, axis: int = -1, exactly: bool = False, edge: float | None = NO_MASK) -> Projection:
    """`exactly` projects in float64, and so on the host."""
    return project_later(tensor.cpu() if exactly else tensor, axis, exactly, edge)()


def project_later(
    tensor: torch.Tensor, axis: int = -1, exactly: bool = False, edge: float | None = NO_MASK
) -> Later[Projection]:
    """One row of projections for each position off `axis`.

    Masks would drown all other elements, so they count as zero. They begin at `edge`, which is None for a tensor that
    has none, not even -inf. Any other inf, and NaN, makes a row inf.
    """
    elements = plain(tensor)
    if tensor.is_complex():
        elements = elements.flatten(-2) if tensor.dim() else elements
    if not elements.numel():
        return lambda: Projection(np.zeros((0, _PROJECTIONS), np.float32))
    elements = elements.reshape(1) if elements.dim() == 0 else elements.movedim(axis, -1)
    if elements.shape[-1] > _WIDEST:
        elements = torch.nn.functional.pad(elements.reshape(-1), (0, -elements.numel() % _FOLDED_WIDTH))
        elements = elements.view(-1, _FOLDED_WIDTH)
    is_wide = exactly or elements.dtype is torch.float64
    directions = _directions(elements.shape[-1], elements.device, torch.float64 if is_wide else torch.float32)
    with without_tf32():
        # On the host, a look at the plain projections costs nothing, and mostly spares the search for masks.
        if edge is None or (elements.is_cpu and edge == NO_MASK):
            found = _gathered(rows @ directions for rows in _rows_of(elements, directions.dtype))
            if edge is None or found().isfinite().all():
                return _once(lambda: Projection(_as_rows(found())), elements)
        return _once(_without_masks(elements, directions, edge), elements)


def rows_of_zeros(shape: tuple[int, ...]) -> np.ndarray:
    """What `project` gives for zeros of this shape. They take no memory."""
    size, width = math.prod(shape), shape[-1] if shape else 1
    count = -(-size // (_FOLDED_WIDTH if width > _WIDEST else max(width, 1)))
    return np.broadcast_to(np.float32(0), (min(count, _MOST_ROWS), _PROJECTIONS))


def masks_in(tensor: torch.Tensor, edge: float) -> torch.Tensor:
    """Which elements are -inf, or lie beyond the `edge`."""
    return tensor <= edge if edge < 0 else (tensor >= edge) | tensor.isneginf()


def _once(read: Later[Projection], elements: torch.Tensor) -> Later[Projection]:
    """What needs no wait is read at once, so that only its result takes memory."""
    if not elements.is_cpu:
        return cache(read)
    found = read()
    return lambda: found


def _without_masks(elements: torch.Tensor, directions: torch.Tensor, edge: float) -> Later[Projection]:
    counts = []

    def projected(rows: torch.Tensor) -> torch.Tensor:
        is_mask = masks_in(rows, edge)
        counts.append(host.read_later(is_mask.sum(), rows.isneginf().sum()))
        return rows.masked_fill(is_mask, 0) @ directions

    found = _gathered(map(projected, _rows_of(elements, directions.dtype)))

    def read() -> Projection:
        masks, minus_infs = (int(sum(column)) for column in zip(*(count() for count in counts), strict=True))
        return Projection(_as_rows(found()), masks, minus_infs)

    return read


def _rows_of(elements: torch.Tensor, dtype: torch.dtype) -> Iterator[torch.Tensor]:
    """Matrices that together have all rows, in order. Each is small enough to be converted."""
    size = _CHUNK if elements.is_cpu else min(_CHUNK, piece_size())
    if elements.numel() <= size or elements.dim() == 1:
        yield elements.reshape(-1, elements.shape[-1]).to(dtype)
    elif count := size // elements[0].numel():
        for part in elements.split(count):
            yield from _rows_of(part, dtype)
    else:
        for part in elements:
            yield from _rows_of(part, dtype)


def _gathered(parts: Iterable[torch.Tensor]) -> Later[torch.Tensor]:
    copies = [host.stored(part.float()) for part in parts]

    def read() -> torch.Tensor:
        host.wait_for_copies()
        return torch.cat(copies)

    return read


def _as_rows(projections: torch.Tensor) -> np.ndarray:
    found = projections.numpy()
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


def _folded(rows: np.ndarray) -> np.ndarray:
    """Sums of rows under random signs. They keep the distance between tensors of one shape."""
    padded = np.pad(rows, ((0, -len(rows) % _MOST_ROWS), (0, 0)))
    padded *= np.random.RandomState(1).choice(np.array([-1, 1], np.float32), (len(padded), 1))
    with np.errstate(all="ignore"):
        return padded.reshape(-1, _MOST_ROWS, _PROJECTIONS).sum(0)
