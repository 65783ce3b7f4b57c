"""The few elements of a tensor from which its typical magnitude is judged."""

from __future__ import annotations

import math
from functools import lru_cache

import torch

SAMPLE = 31
_SPREAD_SAMPLE = 256
_GOLDEN = (math.sqrt(5) - 1) / 2


def in_memory_order(tensor: torch.Tensor) -> torch.Tensor:
    """The same set of numbers, in a shape that a reduction need not copy. Expanded dimensions are dropped."""
    if tensor.is_contiguous():
        return tensor
    axes = sorted([pair for pair in zip(tensor.stride(), tensor.shape, strict=True) if pair[0]], reverse=True)
    return tensor.as_strided([size for _, size in axes], [stride for stride, _ in axes])


@lru_cache(maxsize=512)
def sample_step(count: int) -> tuple[int, int]:
    """The distance between samples, as a fraction. Steps of the golden ratio favour no row or column."""
    if count <= SAMPLE:
        return count, SAMPLE
    return next(step for step in range(round(count * _GOLDEN), count) if math.gcd(step, count) == 1), 1


def sample_positions(count: int, device: torch.device | None = None) -> torch.Tensor:
    """Only the CPU's are cached here, because a device's belong to the stream that computed them."""
    return cpu_positions(count) if device is None or device.type == "cpu" else _positions(count, device)


def sample_offsets(tensor: torch.Tensor) -> torch.Tensor:
    """Where the samples lie in memory, counted from the tensor's first element."""
    positions = sample_positions(tensor.numel(), tensor.device)
    if tensor.is_contiguous():
        return positions
    offsets = torch.zeros_like(positions)
    for size, stride in zip(reversed(tensor.shape), reversed(tensor.stride()), strict=True):
        offsets, positions = offsets + positions % size * stride, positions // size
    return offsets


def spread_sample(tensor: torch.Tensor) -> torch.Tensor:
    """A copy of some elements, from the same places in each tensor of this size."""
    if (count := tensor.numel()) <= _SPREAD_SAMPLE:
        return tensor.flatten().clone()
    step = sample_step(count)[0]
    return tensor.take(torch.arange(0, _SPREAD_SAMPLE * step, step, device=tensor.device) % count)


def typical_of(samples: torch.Tensor) -> list[float | None]:
    """For each row, the median magnitude of its finite, nonzero elements."""
    sizes = samples.cpu().abs()
    sizes = sizes.to(torch.promote_types(sizes.dtype, torch.float32))
    medians = sizes.masked_fill((sizes == 0) | sizes.isinf(), math.nan).nanmedian(dim=1).values
    return [None if math.isnan(median) else median for median in medians.tolist()]


def _positions(count: int, device: torch.device) -> torch.Tensor:
    numerator, denominator = sample_step(count)
    return torch.arange(SAMPLE, device=device) * numerator // denominator % count


@lru_cache(maxsize=512)
def cpu_positions(count: int) -> torch.Tensor:
    with torch.inference_mode(False):
        return _positions(count, torch.device("cpu"))
