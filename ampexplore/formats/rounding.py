"""Rounds a matrix as each format does, with the arithmetic of torchao's recipes. The result is float32."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from ..runtime.memory.room import piece_size

_LEAST_AMAX = 1e-12
_BLOCKS = {"mxfp8": 32, "mxfp4": 32, "nvfp4": 16}


class _Grid(NamedTuple):
    """The numbers of an element: `normal` is the least normal one."""

    fraction_bits: int
    normal: float
    largest: float


_E4M3, _E5M2, _E2M1 = _Grid(3, 2.0**-6, 448.0), _Grid(2, 2.0**-14, 57344.0), _Grid(1, 1.0, 6.0)


class Rounded(NamedTuple):
    """`beyond` marks the elements that were too large for their scale."""

    values: torch.Tensor
    beyond: torch.Tensor


def rounded_in_pieces(matrix: torch.Tensor, format: str, is_gradient: bool = False) -> Iterator[tuple[slice, Rounded]]:
    """The same as `rounded`, for some rows at a time, so that its temporaries fit on an accelerator."""
    count = max(1, piece_size() // max(1, matrix.shape[-1]))
    if matrix.is_cpu or count >= len(matrix):
        yield slice(None), rounded(matrix, format, is_gradient)
        return
    largest = torch.linalg.vector_norm(matrix, math.inf).float()
    for start in range(0, len(matrix), count):
        rows = slice(start, start + count)
        yield rows, rounded(matrix[rows], format, is_gradient, largest)


def rounded(
    matrix: torch.Tensor, format: str, is_gradient: bool = False, largest: torch.Tensor | None = None
) -> Rounded:
    """Rows and blocks lie along the last dimension, which is the one that a product sums over.

    For some rows of a matrix, give the `largest` magnitude of the whole.
    """
    x = matrix.float()
    if not x.numel():
        return Rounded(x, x.bool())
    if largest is None and format in ("fp8", "nvfp4"):
        largest = x.abs().max()
    if format in _BLOCKS:
        width, size = x.shape[-1], _BLOCKS[format]
        blocks = F.pad(x, (0, -width % size)).unflatten(-1, (-1, size))
        found = _nvfp4(blocks, largest) if format == "nvfp4" else _mx(blocks, _E4M3 if format == "mxfp8" else _E2M1)
        return Rounded(*(part.flatten(-2)[..., :width] for part in found))
    is_rowwise = format == "fp8-rowwise"
    grid = _E5M2 if is_gradient and not is_rowwise else _E4M3
    amax = x.abs().amax(-1, keepdim=True) if is_rowwise else largest
    assert amax is not None
    # Dividing a number by a tensor would round twice. This gives what torchao gets by way of float64.
    scale = torch.full_like(amax, grid.largest) / amax.clamp(min=_LEAST_AMAX)
    scale = scale.log2().floor().exp2() if is_rowwise else scale
    elements, beyond = _on_grid(x * scale, grid)
    return Rounded(elements / scale, beyond)


def _mx(blocks: torch.Tensor, grid: _Grid) -> Rounded:
    """Each block's scale is the power of two at or above what its largest element needs."""
    exponent = (blocks.abs().amax(-1, keepdim=True) / grid.largest).log2().ceil().clamp(-127, 127)
    elements, beyond = _on_grid(blocks * torch.where(exponent == -127, 1.0, (-exponent).exp2()), grid)
    return Rounded(elements * exponent.exp2(), beyond)


def _nvfp4(blocks: torch.Tensor, largest: Any) -> Rounded:
    """Each block's scale is an e4m3 number, on top of one scale for the tensor. Zeros stay zeros; torchao makes NaN."""
    amax = blocks.abs().amax(-1, keepdim=True)
    overall = largest / (_E4M3.largest * _E2M1.largest)
    overall = torch.where(overall == 0, 1.0, overall)
    own = _on_grid((amax / _E2M1.largest / overall).clamp(min=_E4M3.normal), _E4M3).values
    elements, beyond = _on_grid(blocks * (1.0 / overall / own), _E2M1)
    return Rounded(elements * (overall * own), beyond)


def _on_grid(x: torch.Tensor, grid: _Grid) -> Rounded:
    """To the nearest number, ties to even. Arithmetic does it on any device, also one that has no float8 dtype."""
    within = x.clamp(-grid.largest, grid.largest)
    powers = within.abs().clamp_(min=grid.normal).view(torch.int32).bitwise_and_(0x7F800000).view(torch.float32)
    step = powers.mul_(2.0**-grid.fraction_bits)
    return Rounded(within.div_(step).round_().mul_(step), x.abs() > grid.largest * (1 + 2.0**-20))
