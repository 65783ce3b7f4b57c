"""Statistics from ATen's own ops, for any device and dtype."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cache, partial

import torch

from .buffer import EXTREMES, FLUSHED, FRACTION, MOVED, NONFINITE, SAMPLES, ZEROS, Chunk, Part, StreamBuffer, Tally
from .sample import SAMPLE, in_memory_order, sample_offsets
from .usage import bytes_in_use

PIECE = 2**24  # The most elements that are measured at once: float32 counts exactly up to here.
_LEAST_PIECE = 2**13
# An element needs up to 8 bytes of scratch memory, so this keeps the scratch near 3% of what the device holds.
_BYTES_IN_USE_PER_ELEMENT = 256
FLOATS = frozenset([torch.float64, torch.float32, torch.bfloat16, torch.float16])
INTEGERS = frozenset([torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool])


@cache
def is_measurable(dtype: torch.dtype) -> bool:
    """Packed formats, such as float4, cannot be cast."""
    if dtype in FLOATS or dtype in INTEGERS or dtype.is_complex:
        return True
    try:
        torch.empty(1, dtype=dtype, device="cpu").float()
    except RuntimeError:
        return False
    return True


def measure(buffer: StreamBuffer, tensor: torch.Tensor, count_zeros: bool) -> list[Part]:
    """Five ops for each piece of a float tensor and one for an integer tensor, and one more for the sample."""
    distinct = in_memory_order(tensor)
    repeats = tensor.numel() // distinct.numel()
    parts: list[Part] = []
    for (piece,) in _pieces(_piece_size(buffer, distinct), distinct):
        chunk, index = buffer.new_slot()
        piece = _reducible(piece)
        dtype = piece.dtype
        has_sample = not parts and (tensor.is_floating_point() or tensor.is_complex())
        if has_sample:
            _gather_sample(buffer, distinct, chunk.field(SAMPLES, dtype, SAMPLE)[index])
        extremes = chunk.field(EXTREMES, dtype, 4)[index]
        if dtype in FLOATS:
            _reduce_floats(piece, extremes, chunk.field(NONFINITE, _counting(dtype))[index, 0])
        else:
            torch.aminmax(piece, out=(extremes[0], extremes[3]))
        if count_zeros:
            _count(torch.eq(piece, 0, out=_flags(piece)), chunk.field(ZEROS, torch.float32)[index, 0])
        parts.append((chunk, index, partial(_read, dtype, piece.numel(), repeats, has_sample)))
    return parts


def measure_cast(buffer: StreamBuffer, result: torch.Tensor, source: torch.Tensor) -> list[Part]:
    """`buffer` is on the source's device. If the result is not, the cast is repeated there: a copy would wait."""
    is_narrow = source.is_mps or all(t.itemsize <= 2 or t.dtype is torch.float32 for t in (source, result))
    wide = torch.float32 if is_narrow else torch.float64
    parts: list[Part] = []
    for before, after in _pieces(_piece_size(buffer, source), source, result):
        chunk, index = buffer.new_slot()
        _compare_piece(
            before.to(wide), after if after.device == before.device else before.to(after.dtype), chunk, index
        )
        parts.append((chunk, index, partial(_read_cast, wide)))
    return parts


def _compare_piece(before: torch.Tensor, after: torch.Tensor, chunk: Chunk, index: int) -> None:
    """`before` is in the dtype that they are compared in. One tensor of scratch serves each step in turn."""
    wide = before.dtype
    scratch = after.to(wide, copy=True)
    torch.linalg.vector_norm(scratch.sub_(before), math.inf, out=chunk.field(MOVED, wide)[index, 0])
    torch.linalg.vector_norm(torch.frac(before, out=scratch), math.inf, out=chunk.field(FRACTION, wide)[index, 0])
    flushed = scratch.copy_(after).eq_(0).logical_and_(before)
    _count(flushed, chunk.field(FLUSHED, wide)[index, 0])


def _reduce_floats(piece: torch.Tensor, extremes: torch.Tensor, nonfinite: torch.Tensor) -> None:
    """In one copy non-finite elements lose every minimum, and in the other every maximum.

    The copies differ just where an element is not finite. The first one's maximum is inf only if there is a NaN, and
    the second one's minimum is -inf only if there is a +inf.
    """
    most = torch.finfo(piece.dtype).max
    scratch = piece.new_empty((2, *piece.shape))
    for_low, for_high = scratch.unbind()
    torch.nan_to_num(piece, math.inf, most, most, out=for_low)
    torch.nan_to_num(piece, -most, -math.inf, -most, out=for_high)
    torch.aminmax(scratch.view(2, -1), dim=1, out=(extremes[:2], extremes[2:]))
    _count(for_low.ne_(for_high), nonfinite)


def _gather_sample(buffer: StreamBuffer, tensor: torch.Tensor, out: torch.Tensor) -> None:
    """MPS has no `take`, so this selects from a flat view of the memory."""
    shape, strides = tensor.shape, tensor.stride()
    if (offsets := buffer.sample_offsets.get((shape, strides))) is None:
        offsets = buffer.sample_offsets[shape, strides] = sample_offsets(tensor)
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    memory = tensor.as_strided((span,), (1,))
    if tensor.dtype is out.dtype:
        torch.index_select(memory, 0, offsets, out=out)
    elif tensor.is_complex():
        out.copy_(_reducible(memory.index_select(0, offsets)))
    else:  # Few ops have kernels for float8.
        out.copy_(memory.view(torch.uint8).index_select(0, offsets).view(tensor.dtype))


def _read(
    dtype: torch.dtype, size: int, repeats: int, has_sample: bool, chunk: Chunk, index: int, tally: Tally
) -> None:
    low, posinf_mark, nan_mark, high = chunk.read(EXTREMES, dtype, 4)[index]
    nonfinite = int(chunk.read(NONFINITE, _counting(dtype))[index][0])
    if nonfinite < size:
        tally.low, tally.high = min(tally.low, float(low)), max(tally.high, float(high))
    tally.nonfinite += nonfinite * repeats
    tally.worst = max(tally.worst, 2 if nan_mark == math.inf else 1 if posinf_mark == -math.inf else 0)
    tally.zeros += int(chunk.read(ZEROS, torch.float32)[index][0]) * repeats
    if has_sample:
        tally.typical = chunk.read(SAMPLES, dtype, SAMPLE)[index]


def _read_cast(wide: torch.dtype, chunk: Chunk, index: int, tally: Tally) -> None:
    tally.flushed += int(chunk.read(FLUSHED, wide)[index][0])
    tally.fractional |= chunk.read(FRACTION, wide)[index][0] != 0  # The fraction of inf is NaN.
    (moved,) = chunk.read(MOVED, wide)[index]
    tally.moved = max(tally.moved, math.inf if math.isnan(moved) else moved)


def _piece_size(buffer: StreamBuffer, tensor: torch.Tensor) -> int:
    """How many elements to measure at once. Large pieces take few launches, and small ones fit on a full card."""
    if tensor.is_cpu or tensor.is_meta:
        return PIECE
    if tensor.numel() > _piece_beside(buffer.bytes_in_use):  # Asking takes as long as measuring a piece.
        buffer.bytes_in_use = max(buffer.bytes_in_use, bytes_in_use(tensor.device))
    return _piece_beside(buffer.bytes_in_use)


def _piece_beside(in_use: int) -> int:
    return min(max(in_use // _BYTES_IN_USE_PER_ELEMENT, _LEAST_PIECE), PIECE)


def _pieces(size: int, *tensors: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    """Matching views of tensors of one shape, of at most `size` elements each."""
    first = tensors[0]
    if first.numel() <= size:
        yield tensors
    elif rows := size // (first.numel() // len(first)):
        yield from zip(*(tensor.split(rows) for tensor in tensors), strict=True)
    else:
        for row in zip(*tensors, strict=True):
            yield from _pieces(size, *row)


def _reducible(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype is torch.bool:
        return tensor.view(torch.uint8)
    if tensor.dtype in FLOATS or tensor.dtype in INTEGERS:
        return tensor
    if tensor.is_complex():
        return tensor.to(torch.complex64 if tensor.is_mps else torch.complex128).abs()
    return tensor.float() if tensor.is_floating_point() or tensor.is_mps else tensor.double()


def _counting(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which CUDA sums `dtype` without making a copy."""
    return torch.float64 if dtype is torch.float64 else torch.float32


def _flags(like: torch.Tensor) -> torch.Tensor:
    """Not bool, because CUDA sums bools by way of an int64 copy."""
    return like.new_empty(like.shape, dtype=torch.float16)


def _count(flags: torch.Tensor, out: torch.Tensor) -> None:
    torch.sum(flags, None, dtype=out.dtype, out=out)
