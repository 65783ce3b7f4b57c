"""The range, the typical magnitude and the non-finite count of a tensor."""

from __future__ import annotations

import math
import struct
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import torch

from ...model.formats import FLOAT16_MAX
from ...model.graph import Value
from ..compat import C, is_dense

_FLOATS = frozenset([torch.float64, torch.float32, torch.bfloat16, torch.float16])
_REDUCIBLE = _FLOATS | {torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8}
_WIDENINGS = frozenset([("float16", "float32"), ("bfloat16", "float32"), ("float32", "float64")])
_SAMPLE = 31
_BATCH = 1024  # Samples that may wait before they are reduced to a number each.
_GOLDEN = (math.sqrt(5) - 1) / 2


def _as_float16(number: float) -> float:
    return struct.unpack("e", struct.pack("e", number))[0]


def _as_bfloat16(number: float) -> float:
    (bits,) = struct.unpack("I", struct.pack("f", number))
    return struct.unpack("f", struct.pack("I", (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000))[0]


_ROUNDINGS = {"float16": (_as_float16, 1e-2, FLOAT16_MAX), "bfloat16": (_as_bfloat16, 1e-30, 1e38)}


class Ranges:
    """Fills in `low`, `high`, `nonfinite`, `typical` and `flushed`; all of them are there after `fetch`.

    Reading a number stalls an accelerator, so there they wait on the device.
    """

    def __init__(self, defer: bool = False) -> None:
        self._defer_on_cpu = defer
        self._waiting: dict[Value, torch.Tensor] = {}
        self._sampled: list[Value] = []
        self._samples: list[torch.Tensor] = []
        self._flushed: dict[Value, torch.Tensor] = {}
        self._alike: list[tuple[Value, Value]] = []

    def measure(self, tensor: torch.Tensor, value: Value, is_plain: bool = False) -> None:
        """`is_plain`: the caller knows that `has_plain_values` holds, and that no mode is active."""
        if not is_plain:
            if has_plain_values(tensor):
                with C._DisableTorchDispatch():
                    self.measure(tensor, value, True)
            return
        if not (count := tensor.numel()):
            value.nonfinite = 0
            return
        if tensor.dtype not in _REDUCIBLE and (tensor := _reducible(tensor)) is None:  # type: ignore[assignment]
            return
        if not tensor.is_contiguous():
            tensor = _in_memory_order(tensor)
        on_cpu = tensor.is_cpu
        if not on_cpu and _in_cuda_graph(tensor):
            return
        if tensor.dtype in _FLOATS:
            self._sampled.append(value)
            self._samples.append(tensor.take(_positions(tensor.numel(), None if on_cpu else tensor.device)))
            if on_cpu and len(self._samples) >= _BATCH and not self._waiting:
                self._reduce_samples()
        if self._defer_on_cpu or not on_cpu:
            self._waiting[value] = _summary(tensor, count)
            return
        least, greatest = tensor.aminmax()
        low, high = float(least.item()), float(greatest.item())
        if -math.inf < low <= high < math.inf:
            value.low, value.high, value.nonfinite = low, high, 0
        else:
            _fill(value, *_summary(tensor, count).tolist())

    def count_flushed(self, source: torch.Tensor, result: torch.Tensor, value: Value) -> None:
        """Values that a cast rounds to zero show in no range."""
        if _in_cuda_graph(result):
            return
        if source.dtype in _FLOATS and source.shape == result.shape and all(map(has_plain_values, (source, result))):
            with C._DisableTorchDispatch():
                self._flushed[value] = (
                    source.count_nonzero().to(result.device, non_blocking=result.is_cuda) - result.count_nonzero()
                )

    def share(self, source: Value, value: Value) -> None:
        """Give a value the range of another that has the same elements."""
        if source.nonfinite is None and source in self._waiting:
            self._waiting[value] = self._waiting[source]
        value.low, value.high, value.nonfinite = source.low, source.high, source.nonfinite
        self._alike.append((source, value))

    def has(self, value: Value) -> bool:
        return value.nonfinite is not None or value in self._waiting

    def follow_copy(self, source: Value, value: Value) -> bool:
        """Rounding keeps order, so a copy's range follows from its operand's, unless it overflows or underflows."""
        if source.dtype == value.dtype or (source.dtype, value.dtype) in _WIDENINGS:
            if is_known := source.device == value.device and self.has(source):
                self.share(source, value)
            return is_known
        rounding = _ROUNDINGS.get(value.dtype) if source.dtype == "float32" and source.nonfinite == 0 else None
        if rounding is None or source.low is None or source.high is None:
            return False
        rounded, least, greatest = rounding
        if not least < max(-source.low, source.high) < greatest:
            return False
        value.low, value.high, value.nonfinite = rounded(source.low), rounded(source.high), 0
        self._alike.append((source, value))
        return True

    def fetch(self) -> None:
        with C._DisableTorchDispatch():
            for device in {numbers.device for numbers in self._waiting.values() if not numbers.is_cpu}:
                torch.accelerator.synchronize(device)  # They may have been measured on other streams.
            self._reduce_samples()
            for value, row in _fetched(self._waiting):
                _fill(value, *row)
            for value, count in _fetched(self._flushed):
                value.flushed = count
        for source, value in self._alike:
            value.typical = source.typical
        for pile in (self._waiting, self._flushed, self._alike):
            pile.clear()

    def _reduce_samples(self) -> None:
        groups: dict[Any, tuple[list[Value], list[torch.Tensor]]] = defaultdict(lambda: ([], []))
        for value, sample in zip(self._sampled, self._samples, strict=True):
            values, samples = groups[value.device, sample.dtype]
            values.append(value)
            samples.append(sample)
        for values, samples in groups.values():
            sizes = torch.stack(samples).cpu().abs()
            sizes = sizes.to(torch.promote_types(sizes.dtype, torch.float32))
            medians = sizes.masked_fill((sizes == 0) | sizes.isinf(), math.nan).nanmedian(dim=1).values
            for value, median in zip(values, medians.tolist(), strict=True):
                value.typical = None if math.isnan(median) else median
        self._sampled, self._samples = [], []


def has_plain_values(tensor: torch.Tensor) -> bool:
    # FSDP frees the memory under its tensors.
    return is_of_plain_kind(tensor) and (tensor.untyped_storage().nbytes() > 0 or tensor.numel() == 0)


def is_of_plain_kind(tensor: torch.Tensor) -> bool:
    return is_dense(tensor) and not (
        tensor.is_meta
        or tensor.is_quantized
        or tensor.is_neg()
        or tensor._is_zerotensor()
        or C._functorch.is_functorch_wrapped_tensor(tensor)
        or C._functorch.is_legacy_batchedtensor(tensor)
    )


def _in_cuda_graph(tensor: torch.Tensor) -> bool:
    """Our kernels must not become a part of a graph that the user is recording."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


@lru_cache(maxsize=512)
def _positions(count: int, device: torch.device | None) -> torch.Tensor:
    """Steps of the golden ratio fall on no row or column more than on another."""
    with torch.inference_mode(False):
        steps = torch.arange(_SAMPLE, device=device or "cpu")
        if count <= _SAMPLE:
            return steps * count // _SAMPLE
        stride = next(step for step in range(round(count * _GOLDEN), count) if math.gcd(step, count) == 1)
        return steps * stride % count


def _fetched(waiting: dict[Value, torch.Tensor]) -> Iterator[tuple[Value, Any]]:
    """One transfer for each device."""
    by_device = defaultdict(list)
    for value, numbers in waiting.items():
        by_device[numbers.device].append(value)
    for values in by_device.values():
        yield from zip(values, torch.stack([waiting[value] for value in values]).tolist(), strict=True)


def _reducible(tensor: torch.Tensor) -> torch.Tensor | None:
    if tensor.dtype is torch.bool:
        return tensor.view(torch.uint8)  # Bytes are reduced far faster.
    try:
        return tensor.to(torch.complex128).abs() if tensor.is_complex() else tensor.float()
    except (RuntimeError, NotImplementedError):  # Packed formats, such as float4.
        return None


def _in_memory_order(tensor: torch.Tensor) -> torch.Tensor:
    """The same set of numbers, in a shape that `aminmax` need not copy."""
    axes = sorted([pair for pair in zip(tensor.stride(), tensor.shape, strict=True) if pair[0]], reverse=True)
    return tensor.as_strided([size for _, size in axes], [stride for stride, _ in axes])


def _summary(tensor: torch.Tensor, elements: int) -> torch.Tensor:
    """The least and the greatest finite element, and the count of the others among all its `elements`."""
    wide = torch.float32 if tensor.is_mps else torch.float64
    if not tensor.is_floating_point():
        low, high = torch.aminmax(tensor)
        return torch.stack([low, high, torch.zeros_like(low)]).to(wide)
    inf = math.inf
    filled = tensor.nan_to_num(inf, inf, inf)
    low, count = filled.amin(), (filled == inf).count_nonzero() * (elements // tensor.numel())
    high = filled.nan_to_num_(posinf=-inf).amax()
    return torch.stack([low.to(wide), high.to(wide), count.to(wide)])


def _fill(value: Value, low: float, high: float, nonfinite: float) -> None:
    value.nonfinite = int(nonfinite)
    if low <= high:
        value.low, value.high = low, high
