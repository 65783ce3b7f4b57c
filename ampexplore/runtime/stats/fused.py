"""Statistics from one launch of a Triton kernel, wherever that kernel has been seen to agree with ATen."""

from __future__ import annotations

import logging
import math
import os
import struct
import threading
from collections.abc import Iterator
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import torch

from ..internals.compat import HALF_DTYPES
from . import aten
from .buffer import EXTREMES, FLUSHED, FRACTION, MOVED, NONFINITE, SAMPLES, ZEROS, Chunk, Part, StreamBuffer, Tally
from .sample import SAMPLE, sample_step

BLOCK = 1024
PROGRAMS = 1024  # Enough to fill a GPU, and few enough that their atomics cost little.
_RANK = 4
_INF_BITS = 0x7F800000

# The dtypes of a tensor and of its source. Integers need only one ATen op, and other dtypes are rare.
Variant = tuple[torch.dtype, torch.dtype | None]
VARIANTS: list[Variant] = [
    *((dtype, None) for dtype in (*HALF_DTYPES, torch.float32)),
    *((dtype, source) for dtype in HALF_DTYPES for source in (*HALF_DTYPES, torch.float32) if source is not dtype),
]

_trusted: dict[tuple[torch.device, Variant], bool] = {}
_checking = threading.Lock()
_log = logging.getLogger(__name__)


class _Layout(NamedTuple):
    """`elements` leaves out the `repeats` of an expanded tensor. `arguments` are the kernel's, from `count` on."""

    elements: int
    repeats: int
    is_dense: bool
    arguments: tuple[int, ...]


def measure(buffer: StreamBuffer, tensor: torch.Tensor, source: torch.Tensor | None) -> list[Part]:
    """No parts if the kernel cannot be used for these tensors."""
    variant = tensor.dtype, None if source is None else source.dtype
    if (source is not None and source.device != tensor.device) or not is_trusted(buffer.device, variant):
        return []
    try:
        return _launch(buffer, tensor, source)
    except Exception:
        _log.debug("The statistics kernel failed to launch", exc_info=True)
        _trusted[buffer.device, variant] = False
        return []


def is_trusted(device: torch.device, variant: Variant) -> bool:
    """The first call for a device and a variant compiles the kernel, tries it, and waits for the device."""
    if (verdict := _trusted.get((device, variant))) is None:
        with _checking:
            verdict = _trusted[device, variant] = variant in VARIANTS and _suits(device) and _check(device, variant)
    return verdict


def _suits(device: torch.device) -> bool:
    """Someone who debugs a kernel in Triton's interpreter should not wait for ours there."""
    return device.type == "cuda" and os.environ.get("TRITON_INTERPRET", "0") == "0"


def _check(device: torch.device, variant: Variant) -> bool:
    try:
        from triton import knobs

        with knobs.cache.scope():  # All compilation happens here, so the user's cache gains nothing of ours.
            home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
            knobs.cache.dir = str(Path(home, "ampexplore", "triton"))
            for tensor, source in _trials(device, *variant):
                buffer = StreamBuffer(device, 3)
                expected = aten.measure(buffer, tensor, count_zeros=True)
                expected += [] if source is None else aten.measure_cast(buffer, tensor, source)
                found = _launch(buffer, tensor, source)
                buffer.receive()
                if Tally.of(found) != Tally.of(expected):
                    raise ArithmeticError(f"Triton gives {Tally.of(found)}, and ATen {Tally.of(expected)}")
    except Exception:
        _log.debug("The statistics kernel is not used for %s on %s", variant, device, exc_info=True)
        return False
    return True


def _trials(
    device: torch.device, dtype: torch.dtype, source_dtype: torch.dtype | None
) -> Iterator[tuple[torch.Tensor, torch.Tensor | None]]:
    """Tensors with the numbers on which kernels go wrong, each over several blocks, both flat and strided."""
    info = torch.finfo(dtype)
    subnormal = info.tiny / 4
    for pattern in (
        [math.nan, math.inf, -math.inf, 0.0, -0.0, subnormal, -subnormal, subnormal / 2**12, 0.0],
        [math.inf, info.min, info.max, 0.3, -1.7],
        [-math.inf, -3.0, -0.1],
        [1.0, 257.0, 2049.0, 4099.0, 5.0],
    ):
        numbers = torch.tensor(pattern * BLOCK, dtype=source_dtype or dtype, device="cpu").view(-1, 4, 16)
        tensor, source = numbers.to(dtype).to(device), numbers.to(device)
        for part in (..., (slice(1, None), slice(3), slice(1, None, 2))):
            yield tensor[part], source[part] if source_dtype else None


def _launch(buffer: StreamBuffer, tensor: torch.Tensor, source: torch.Tensor | None) -> list[Part]:
    from . import kernel

    is_cast = source is not None
    source = tensor if source is None else source
    layout = _layout(tensor.shape, tensor.stride(), source.stride())
    if layout is None:
        return []
    is_flat = layout.is_dense and (layout.elements | tensor.data_ptr() | source.data_ptr()) % 16 == 0
    launch = (kernel.flat if is_flat else kernel.strided)[(min(-(-layout.elements // BLOCK), PROGRAMS),)]
    chunk, index = buffer.new_slot()
    with torch.cuda.device(tensor.get_device()):  # Triton launches on the current device.
        launch(tensor, source, chunk.words, index, *layout.arguments, is_cast, is_flat, BLOCK)
    return [(chunk, index, partial(_read, layout.repeats))]


@lru_cache(maxsize=2048)
def _layout(shape: torch.Size, strides: tuple[int, ...], source_strides: tuple[int, ...]) -> _Layout | None:
    """The tensor's dimensions in memory order, merged where possible. None if the kernel cannot walk them."""
    dims: list[tuple[int, int, int]] = []
    repeats = 1
    for stride, size, source_stride in sorted(zip(strides, shape, source_strides, strict=True)):
        if size == 1 or stride == source_stride == 0:
            repeats *= size
        elif stride == 0:
            return None
        elif dims and (stride, source_stride) == (dims[-1][0] * dims[-1][1], dims[-1][0] * dims[-1][2]):
            dims[-1] = (dims[-1][0] * size, *dims[-1][1:])
        else:
            dims.append((size, stride, source_stride))
    if len(dims) > _RANK:
        return None
    elements = shape.numel() // repeats
    sizes, *steps = zip(*[(1, 0, 0)] * (_RANK - len(dims)), *dims, strict=True)
    arguments = (elements, *sample_step(elements), *sizes[:-1], *steps[0], *steps[1])
    return _Layout(elements, repeats, dims == [(elements, 1, 1)], arguments)


def _read(repeats: int, chunk: Chunk, index: int, tally: Tally) -> None:
    words = chunk.read(0, torch.int64, SAMPLES)[index]
    negated_low, high, worst = words[EXTREMES : EXTREMES + 3]
    tally.low, tally.high = -_number(negated_low - _INF_BITS), _number(high - _INF_BITS)
    tally.worst = worst
    tally.nonfinite, tally.zeros, tally.flushed = (words[word] * repeats for word in (NONFINITE, ZEROS, FLUSHED))
    tally.typical = chunk.read(SAMPLES, torch.float32, SAMPLE)[index]
    tally.fractional = bool(words[FRACTION])
    tally.moved = _number(min(words[MOVED], _INF_BITS))


def _number(rank: int) -> float:
    """The float32 whose magnitude has the bits of the rank's, with the rank's sign."""
    return math.copysign(struct.unpack("f", struct.pack("I", abs(rank)))[0], rank)
