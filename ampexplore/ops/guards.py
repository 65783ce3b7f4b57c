"""Surrounds tensors with poison, so that reading or writing past them shows in the results and harms nothing."""

from __future__ import annotations

import math

import torch

_FRONT_BYTES = 4096  # A multiple of any alignment that a kernel may count on.
_SPARE_BYTES = 32768  # For a whole block past the end of a small tensor.
_LARGE = 30_000.0
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def poison_for(dtype: torch.dtype, is_finite: bool = False) -> float:
    """NaN, or for whole numbers a 1: no result is meant to be all ones, and as an index it stays near its table.

    The other poison, which `is_finite`, is a large number, or False.
    """
    if dtype.is_floating_point or dtype.is_complex:
        return _LARGE if is_finite else math.nan
    return 0 if is_finite and dtype is torch.bool else 1


def same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether two tensors are equal, with NaN equal to itself."""
    if first.shape != second.shape or first.dtype is not second.dtype:
        return False
    if first.is_complex():
        first, second = torch.view_as_real(first.resolve_conj()), torch.view_as_real(second.resolve_conj())
    word = _WORDS[first.element_size()]
    if first.dim() == 1 and all(map(_is_whole_words, (first, second))):
        word = torch.int64  # Several times as fast.
    return torch.equal(first.resolve_neg().view(word), second.resolve_neg().view(word))


def _is_whole_words(flat: torch.Tensor) -> bool:
    return flat.stride(0) == 1 and flat.nbytes % 8 == 0 and flat.storage_offset() * flat.element_size() % 8 == 0


def _span(tensor: torch.Tensor) -> int:
    """How many elements of memory lie between a tensor's first and its last, both included."""
    if not tensor.numel():
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _without_repeats(tensor: torch.Tensor) -> torch.Tensor:
    """An expanded tensor cannot be written, but the one that it was expanded from can."""
    if 0 not in tensor.stride():
        return tensor
    return tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]


class GuardedCopy:
    """A copy of `source` with the same strides, in memory of its own, with a `filling` all around it.

    Behind it there is room for all its elements once more, for a kernel that ignores its strides or its dtype.
    """

    def __init__(self, source: torch.Tensor, filling: float) -> None:
        self._source = source
        width = source.element_size()
        front = _FRONT_BYTES // width
        offset = int(source.storage_offset()) % front  # Keeps how a slice is aligned.
        self._start = front + offset
        room = self._start + _span(source) + source.numel() + _SPARE_BYTES // width
        self._memory = source.new_full([room + -room % 8], filling)
        # A part of a storage is one itself, so the tensor's own offset is as small as it was.
        storage = self._memory.untyped_storage()[_FRONT_BYTES:]
        self.tensor = source.new_empty(0).set_(storage, offset, source.shape, source.stride())
        _without_repeats(self.tensor).copy_(_without_repeats(source))
        self._last_seen = self._memory.clone()

    def writes(self) -> tuple[bool, bool]:
        """Whether its elements, and whether the memory around them, have changed since this was last asked."""
        if same_bits(self._memory, self._last_seen):
            return False, False
        shape, strides, offset = self._source.shape, self._source.stride(), self._start
        before = self._last_seen.as_strided(shape, strides, offset)
        now = self._memory.as_strided(shape, strides, offset)
        is_written = not same_bits(before, now)
        _without_repeats(before).copy_(_without_repeats(now))
        is_overrun = not same_bits(self._memory, self._last_seen)
        self._last_seen.copy_(self._memory)
        return is_written, is_overrun


class PlainCopy:
    """A copy of `source` with the same strides, for code that is trusted to stay within it."""

    def __init__(self, source: torch.Tensor) -> None:
        self._source = source
        self.tensor = source.new_empty_strided(source.shape, source.stride())
        _without_repeats(self.tensor).copy_(_without_repeats(source))

    def writes(self) -> tuple[bool, bool]:
        """Whether its elements have changed, and False for the memory around them."""
        return not same_bits(self.tensor.detach().reshape(-1), self._source.reshape(-1)), False


class Padded:
    """Puts a `filling` behind a tensor that an op has just allocated, and into it too if it `is_blank`."""

    def __init__(self, tensor: torch.Tensor, filling: float, is_blank: bool) -> None:
        storage, width = tensor.untyped_storage(), tensor.element_size()
        used = storage.nbytes() // width
        storage.resize_(used * width + _SPARE_BYTES)
        memory = tensor.new_empty(0).set_(storage)
        self.own, self._behind, self._filling = memory[:used], memory[used:], filling
        (memory if is_blank else self._behind).fill_(filling)

    def is_overrun(self) -> bool:
        if self._behind.untyped_storage().nbytes() != self.own.nbytes + _SPARE_BYTES:
            return False  # The op has resized or freed it.
        return not same_bits(self._behind, torch.full_like(self._behind, self._filling))
