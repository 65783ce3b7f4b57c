"""The errors of gradients, and how they fit into float16's range."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field

import torch

from ..model.accuracy import GradientError, ScaleRange
from ..model.dtypes import FLOAT16_MAX
from ..runtime.memory import host
from ..runtime.stats.distance import (
    Distance,
    Later,
    distance,
    extreme_later,
    paired_chunks,
    plain,
    squares_later,
)

_FLUSHED_BELOW = 2.0**-25
_UNDERFLOW = 0.01  # A gradient underflows when float16's smallest step costs more of its norm than this.
_EXPONENTS = range(-40, 65)
_SAMPLE = 1024


@dataclass(slots=True)
class GradientRange:
    """The gradients of one site or parameter in the float32 run, under the loss scale that it had.

    `lost` is the sum of squares that float16's smallest step would cost, for each further factor
    of `2 ** _EXPONENTS`. Small elements are bounded, so a sample tells it well. The figures are there after `read`.
    """

    max_abs: float = 0.0
    squares: float = 0.0
    flushed_squares: float = 0.0
    lost: torch.Tensor = field(default_factory=lambda: torch.zeros(len(_EXPONENTS), dtype=torch.float64, device="cpu"))
    _unread: list[Callable[[], None]] = field(default_factory=list)

    def add(self, gradient: torch.Tensor, scale: float = 1.0) -> None:
        flat = plain(gradient).reshape(-1)
        largest, total, count = extreme_later(flat), squares_later(flat), len(flat)
        sample = host.sent(flat[:: _stride(count)].clone())
        self._unread.append(lambda: self._count(largest() * scale, total() * scale**2, sample.double() * scale, count))

    def read(self) -> GradientRange:
        host.wait_for_copies()
        for count in self._unread:
            count()
        self._unread.clear()
        return self

    def _count(self, largest: float, total: float, sample: torch.Tensor, elements: int) -> None:
        if not 0 < largest < math.inf:
            return
        sample = sample.square()
        weight = elements / len(sample)
        flushed = weight * sample[sample <= _FLUSHED_BELOW**2].sum().item()
        steps = _FLUSHED_BELOW**2 / 3 * 4.0 ** -torch.tensor(_EXPONENTS, dtype=torch.float64, device="cpu")
        self.max_abs, self.squares = max(self.max_abs, largest), self.squares + total
        self.flushed_squares += total if largest <= _FLUSHED_BELOW else min(flushed, total)
        self.lost += (weight * torch.minimum(sample, steps[:, None]).sum(1)).maximum(steps.clamp(max=largest**2))

    @property
    def flushed(self) -> float:
        return math.sqrt(self.flushed_squares / self.squares) if self.squares else 0.0


def scale_range(ranges: Iterable[GradientRange], present: float) -> ScaleRange | None:
    """From gradients that were measured under the loss scale `present`."""
    ranges = [found for found in ranges if found.read().squares]
    if not ranges:
        return None
    too_small = max(int((found.lost > _UNDERFLOW**2 * found.squares).sum()) for found in ranges)
    low = math.ceil(_EXPONENTS.start + too_small + math.log2(present))
    high = math.floor(math.log2(FLOAT16_MAX * present / max(found.max_abs for found in ranges)))
    return ScaleRange(2.0**low, 2.0**high)


def gradient_errors(
    gradients: dict[str, torch.Tensor],
    reference: dict[str, torch.Tensor],
    in_half: set[str],
    scale: float,
    noise: Collection[str],
) -> tuple[list[GradientError], float]:
    """Of each gradient, and of all together.

    `in_half` names those that pass through half precision, and `noise` those that are known to be only rounding.
    """
    total, found = Distance(), {}
    for name, wanted in reference.items():
        gradient = gradients[name] if name in gradients else torch.zeros_like(wanted)
        floor = _FLUSHED_BELOW / scale if name in in_half else 0.0
        found[name] = distance(gradient, wanted), _flushed_squares(gradient, wanted, floor), max(1, wanted.numel())
        total += found[name][0]
    sizes = [apart.reference / count for name, (apart, _, count) in found.items() if name not in noise]
    typical = statistics.median_high([size for size in sizes if size] or [0.0])  # On some CPUs, noise is exactly 0.
    errors = []
    for name, (apart, flushed, count) in found.items():
        near_zero = name in noise
        error = Distance(apart.difference, typical * count) if near_zero else apart
        share = 0.0 if near_zero else min(1.0, math.sqrt(flushed() / apart.reference))
        errors.append(GradientError(name, math.sqrt(apart.reference), error.relative, near_zero, share))
    return errors, total.relative


def _flushed_squares(gradient: torch.Tensor, wanted: torch.Tensor, floor: float) -> Later[float]:
    """Of the elements that are too small for float16, or that came out as zero since earlier ones were."""
    pairs = paired_chunks(gradient, wanted)
    readings = [squares_later(part.where((part.abs() <= floor) | (mixed == 0), 0)) for mixed, part in pairs]
    return lambda: sum(read() for read in readings)


def _stride(count: int) -> int:
    """One that shares no factor with the tensor's dimensions, so that it visits all columns."""
    stride = max(1, count // _SAMPLE)
    while math.gcd(stride, count) > 1:
        stride += 1
    return stride
