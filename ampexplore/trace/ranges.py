"""The range and the non-finite count of a tensor."""

from __future__ import annotations

import math
from collections import defaultdict

import torch

from ..model.graph import Value
from .compat import C, is_dense

_REDUCIBLE = frozenset(
    [
        *(torch.float64, torch.float32, torch.bfloat16, torch.float16),
        *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool),
    ]
)


class Ranges:
    """Fills in `low`, `high` and `nonfinite`.

    Reading a number stalls an accelerator, so there they wait on the device until `fetch`.
    """

    def __init__(self, defer: bool = False) -> None:
        self._defer_on_cpu = defer
        self._waiting: dict[Value, torch.Tensor] = {}

    def measure(self, tensor: torch.Tensor, value: Value) -> None:
        if not _has_plain_values(tensor):
            return
        if tensor.numel() == 0:
            value.nonfinite = 0
            return
        with C._DisableTorchDispatch():
            numbers = tensor if tensor.dtype in _REDUCIBLE else _widened(tensor)
            if numbers is None:
                return
            if not tensor.is_cpu or self._defer_on_cpu:
                self._waiting[value] = _summary(numbers)
                return
            low, high = (float(end) for end in torch.aminmax(_in_memory_order(numbers)))
            if math.isfinite(low) and math.isfinite(high):
                value.low, value.high, value.nonfinite = low, high, 0
            else:
                _fill(value, *_summary(numbers).tolist())

    def share(self, source: Value, value: Value) -> bool:
        """Give a value the range of another that has the same elements, if that one has any."""
        if source in self._waiting:
            self._waiting[value] = self._waiting[source]
            return True
        value.low, value.high, value.nonfinite = source.low, source.high, source.nonfinite
        return source.nonfinite is not None

    def fetch(self) -> None:
        by_device = defaultdict(list)
        for value, summary in self._waiting.items():
            by_device[summary.device].append(value)
        for values in by_device.values():
            rows = torch.stack([self._waiting[value] for value in values]).tolist()
            for value, row in zip(values, rows, strict=True):
                _fill(value, *row)
        self._waiting.clear()


def _has_plain_values(tensor: torch.Tensor) -> bool:
    return is_dense(tensor) and not (
        tensor.is_meta
        or tensor.is_quantized
        or tensor.is_neg()
        or tensor._is_zerotensor()
        or C._functorch.is_functorch_wrapped_tensor(tensor)
        or C._functorch.is_legacy_batchedtensor(tensor)
    )


def _widened(tensor: torch.Tensor) -> torch.Tensor | None:
    try:
        return tensor.to(torch.complex128).abs() if tensor.is_complex() else tensor.float()
    except (RuntimeError, NotImplementedError):  # Packed formats, such as float4.
        return None


def _in_memory_order(tensor: torch.Tensor) -> torch.Tensor:
    """The same set of numbers, in a shape that `aminmax` need not copy."""
    if tensor.is_contiguous():
        return tensor
    axes = sorted((pair for pair in zip(tensor.stride(), tensor.shape, strict=True) if pair[0]), reverse=True)
    return tensor.as_strided([size for _, size in axes], [stride for stride, _ in axes])


def _summary(tensor: torch.Tensor) -> torch.Tensor:
    """The least and the greatest finite element, and the count of the others."""
    wide = torch.float32 if tensor.is_mps else torch.float64
    if not tensor.is_floating_point():
        low, high = torch.aminmax(tensor)
        return torch.stack([low, high, torch.zeros_like(low)]).to(wide)
    inf = math.inf
    low, high = tensor.nan_to_num(inf, inf, inf).amin(), tensor.nan_to_num(-inf, -inf, -inf).amax()
    count = tensor.numel() - tensor.isfinite().count_nonzero()
    return torch.stack([low.to(wide), high.to(wide), count.to(wide)])


def _fill(value: Value, low: float, high: float, nonfinite: float) -> None:
    value.nonfinite = int(nonfinite)
    if low <= high:
        value.low, value.high = low, high
