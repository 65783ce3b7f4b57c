"""The shortcut for CPU tensors, which cost nothing to read. It gives the numbers that `DeviceRows` would."""

from __future__ import annotations

import ctypes
import math
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any

import torch

from .aten import FLOATS
from .sample import SAMPLE, cpu_positions, in_memory_order, typical_of

REDUCIBLE = FLOATS | {torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool}
_SMALL = 2**16  # Bytes. Copying so many costs less than calling an op from cold caches.
_MOST_WAITING = 2**21

# low, high, nonfinite, typical, special. Values with the same elements share one such list.
Numbers = list[Any]


class HostRows:
    """Small tensors are copied, and those of one size are reduced together. `flush` fills in all their numbers."""

    def __init__(self) -> None:
        self._waiting: dict[tuple[torch.dtype, int], list[tuple[Numbers, bytes]]] = defaultdict(list)
        self._samples: dict[torch.dtype, list[tuple[list[Numbers], torch.Tensor]]] = defaultdict(list)
        self._later: list[Callable[[], None]] = []
        self._bytes = 0

    def measure(self, tensor: torch.Tensor) -> Numbers:
        numbers: Numbers = []
        if data := self.copy_if_small(tensor):
            self._waiting[tensor.dtype, len(data)].append((numbers, data))
        else:
            self.measure_now(tensor, numbers)
        return numbers

    def measure_now(self, tensor: torch.Tensor, numbers: Numbers) -> None:
        """Only the typical magnitude waits."""
        ordered = _reducible(in_memory_order(tensor))
        least, greatest = ordered.aminmax()
        numbers += _from_extremes(least.item(), greatest.item(), lambda: ordered, tensor.numel())
        if ordered.is_floating_point():
            self._samples[ordered.dtype].append(([numbers], ordered.take(cpu_positions(ordered.numel()))))
            self._bytes += 512

    def copy_if_small(self, tensor: torch.Tensor) -> bytes | None:
        if self._bytes > _MOST_WAITING:
            self.flush()
        if (size := tensor.nbytes) > _SMALL or not tensor.is_contiguous():
            return None
        self._bytes += size
        return ctypes.string_at(tensor.data_ptr(), size)

    def after_flush(self, work: Callable[[], None]) -> None:
        self._later.append(work)

    def flush(self) -> None:
        waiting, later = self._waiting, self._later
        self._waiting, self._later, self._bytes = defaultdict(list), [], 0
        for (dtype, _), group in waiting.items():
            rows = _reducible(tensor_of([data for _, data in group], dtype)).view(len(group), -1)
            width, lows, highs = rows.size(1), rows.amin(1).tolist(), rows.amax(1).tolist()
            for index, (numbers, _) in enumerate(group):
                numbers += _from_extremes(lows[index], highs[index], partial(rows.select, 0, index), width)
            if dtype.is_floating_point:
                samples = rows.index_select(1, cpu_positions(width)).view(-1)
                self._samples[dtype].append(([numbers for numbers, _ in group], samples))
        for work in later:
            work()
        self._set_typical()

    def _set_typical(self) -> None:
        sampled, self._samples = self._samples, defaultdict(list)
        for groups in sampled.values():
            typicals = typical_of(torch.cat([samples for _, samples in groups]).view(-1, SAMPLE))
            for numbers, typical in zip(chain.from_iterable(group for group, _ in groups), typicals, strict=True):
                numbers[3] = typical


def tensor_of(parts: list[bytes], dtype: torch.dtype) -> torch.Tensor:
    return torch.frombuffer(bytearray().join(parts), dtype=dtype)


def _reducible(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(torch.uint8) if tensor.dtype is torch.bool else tensor


def _from_extremes(least: float, greatest: float, tensor: Callable[[], torch.Tensor], elements: int) -> Numbers:
    """If the extremes are finite, so is all the rest. An expanded tensor stands for more `elements` than it holds."""
    inf = math.inf
    if -inf < least <= greatest < inf:
        return [least + 0.0, greatest + 0.0, 0, None, None]  # The sum makes a float, and 0.0 of -0.0.
    filled = tensor().nan_to_num(inf, inf, inf)
    low, count = filled.amin().item(), int((filled == inf).count_nonzero()) * (elements // filled.numel())
    high = greatest if greatest < inf else filled.nan_to_num_(posinf=-inf).amax().item()
    ends = [low + 0.0, high + 0.0] if low <= high else [None, None]
    return [*ends, count, None, "-inf" if greatest < inf else "+inf" if greatest == inf else "nan"]
