"""The Triton kernel that fills a slot in one pass. Importing this file imports Triton.

It works on the bits of float32 numbers, so a device that flushes subnormals cannot change a range or a count.
"""

# No `from __future__ import annotations` here: Triton reads the annotations.
import triton
import triton.language as tl

from . import buffer, sample

EXTREMES = tl.constexpr(buffer.EXTREMES)
NONFINITE = tl.constexpr(buffer.NONFINITE)
ZEROS = tl.constexpr(buffer.ZEROS)
FLUSHED = tl.constexpr(buffer.FLUSHED)
FRACTION = tl.constexpr(buffer.FRACTION)
MOVED = tl.constexpr(buffer.MOVED)
SAMPLES = tl.constexpr(buffer.SAMPLES)
WORDS = tl.constexpr(buffer.WORDS)
SAMPLE = tl.constexpr(sample.SAMPLE)
INF = tl.constexpr(0x7F800000)
MAGNITUDE = tl.constexpr(0x7FFFFFFF)


@triton.jit
def _load_bits(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    numbers = tl.load(pointers, mask=mask, other=0.0)
    if numbers.dtype == tl.bfloat16:
        bits = numbers.to(tl.int16, bitcast=True).to(tl.int32) << 16
    else:
        bits = numbers.to(tl.float32).to(tl.int32, bitcast=True)
    return bits


@triton.jit
def _offsets(positions: tl.tensor, sizes: tl.tuple, strides: tl.tuple, IS_FLAT: tl.constexpr) -> tl.tensor:
    """Dimensions are listed from the innermost. Division is slow, so those of size 1 are skipped."""
    offsets = positions
    if not IS_FLAT:
        offsets = tl.zeros_like(positions)
        for dim in tl.static_range(3):
            if sizes[dim] > 1:
                offsets += positions % sizes[dim] * strides[dim]
                positions = positions // sizes[dim]
        offsets += positions * strides[3]
    return offsets


def fill_slot(
    tensor: tl.tensor, source: tl.tensor, words: tl.tensor, index: tl.int64, count: tl.int64,
    step_numerator: tl.int64, step_denominator: tl.int64,
    size0: tl.int64, size1: tl.int64, size2: tl.int64,
    stride0: tl.int64, stride1: tl.int64, stride2: tl.int64, stride3: tl.int64,
    source_stride0: tl.int64, source_stride1: tl.int64, source_stride2: tl.int64, source_stride3: tl.int64,
    IS_CAST: tl.constexpr, IS_FLAT: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Each program reduces its share of the blocks, and merges that into the slot with atomics on integers."""
    sizes = (size0, size1, size2)
    strides = (stride0, stride1, stride2, stride3)
    source_strides = (source_stride0, source_stride1, source_stride2, source_stride3)
    slot = words + index.to(tl.int64) * WORDS

    # A number's rank is the bits of its magnitude, with its sign. Ranks are ordered as the numbers are.
    negated_low = tl.full([BLOCK], -INF, tl.int32)
    high = tl.full([BLOCK], -INF, tl.int32)
    worst = tl.zeros([BLOCK], tl.int32)
    nonfinite = tl.zeros([BLOCK], tl.int32)
    zeros = tl.zeros([BLOCK], tl.int32)
    flushed = tl.zeros([BLOCK], tl.int32)
    fractional = tl.zeros([BLOCK], tl.int32)
    moved = tl.zeros([BLOCK], tl.int32)

    block = tl.program_id(0).to(tl.int64)
    while block * BLOCK < count:
        positions = block * BLOCK + tl.arange(0, BLOCK)
        inside = positions < count
        bits = _load_bits(tensor + _offsets(positions, sizes, strides, IS_FLAT), inside)
        size = bits & MAGNITUDE
        rank = tl.where(bits < 0, -size, size)
        is_finite = inside & (size < INF)
        negated_low = tl.maximum(negated_low, tl.where(is_finite, -rank, -INF))
        high = tl.maximum(high, tl.where(is_finite, rank, -INF))
        worst = tl.maximum(worst, tl.where(size > INF, 2, (rank == INF).to(tl.int32)))
        nonfinite += (size >= INF).to(tl.int32)
        zeros += (inside & (size == 0)).to(tl.int32)
        if IS_CAST:
            source_bits = _load_bits(source + _offsets(positions, sizes, source_strides, IS_FLAT), inside)
            source_size = source_bits & MAGNITUDE
            before = source_bits.to(tl.float32, bitcast=True)
            flushed += ((size == 0) & (source_size != 0)).to(tl.int32)
            whole_size = tl.floor(before).to(tl.int32, bitcast=True) & MAGNITUDE
            fractional |= ((source_size >= INF) | (whole_size != source_size)).to(tl.int32)
            change = bits.to(tl.float32, bitcast=True) - before
            moved = tl.maximum(moved, change.to(tl.int32, bitcast=True) & MAGNITUDE)
        block += tl.num_programs(0)

    # The slot starts at zero, so ranks are shifted until zero stands for no finite element.
    tl.atomic_max(slot + EXTREMES, tl.max(negated_low).to(tl.int64) + INF, sem="relaxed")
    tl.atomic_max(slot + EXTREMES + 1, tl.max(high).to(tl.int64) + INF, sem="relaxed")
    tl.atomic_max(slot + EXTREMES + 2, tl.max(worst).to(tl.int64), sem="relaxed")
    tl.atomic_add(slot + NONFINITE, tl.sum(nonfinite.to(tl.int64)), sem="relaxed")
    tl.atomic_add(slot + ZEROS, tl.sum(zeros.to(tl.int64)), sem="relaxed")
    if IS_CAST:
        tl.atomic_add(slot + FLUSHED, tl.sum(flushed.to(tl.int64)), sem="relaxed")
        tl.atomic_max(slot + FRACTION, tl.max(fractional).to(tl.int64), sem="relaxed")
        tl.atomic_max(slot + MOVED, tl.max(moved).to(tl.int64), sem="relaxed")

    if tl.program_id(0) == 0:
        steps = tl.arange(0, SAMPLE + 1)
        picked = steps.to(tl.int64) * step_numerator // step_denominator % count
        samples = _load_bits(tensor + _offsets(picked, sizes, strides, IS_FLAT), steps < SAMPLE)
        tl.store((slot + SAMPLES).to(tl.pointer_type(tl.int32)) + steps, samples, mask=steps < SAMPLE)


# Triton compiles a kernel again for each argument that is 1 or a multiple of 16, unless told not to. `flat` is only
# given pointers and counts that are multiples of 16, which lets it load vectors.
_ALIGNED = ["tensor", "source", "count"]
_ANY = [name for name, kind in fill_slot.__annotations__.items() if kind is tl.int64 and name not in _ALIGNED]
flat = triton.jit(fill_slot, do_not_specialize=_ANY)
strided = triton.jit(fill_slot, do_not_specialize=_ANY + _ALIGNED, do_not_specialize_on_alignment=_ALIGNED)
