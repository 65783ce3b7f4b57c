"""Memory on a device that statistics are written to, and its copy on the host.

A slot is a row of 64-bit words, all zero at first. Each field starts at a word, and may hold any dtype.
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from .sample import SAMPLE, typical_of

# The word at which each field starts. The last word is never written, and shows whether a slot reached the host.
EXTREMES, NONFINITE, ZEROS, FLUSHED, FRACTION, MOVED, SAMPLES = 0, 4, 5, 6, 7, 8, 9
WORDS = SAMPLES + SAMPLE + 1
CHUNK = 256
TRICKLE = 32  # Slots that may be filled before they are sent to the host.


@dataclass(slots=True)
class Tally:
    """The numbers in one tensor's slots, under the names that `Row` gives them.

    worst: 2 if there is a NaN, or else 1 if there is a +inf.
    fractional: some element of the source is not a whole number.
    """

    low: float = math.inf
    high: float = -math.inf
    nonfinite: int = 0
    worst: int = 0
    typical: float | None = None
    zeros: int = 0
    flushed: int = 0
    fractional: bool = False
    moved: float = 0.0

    @classmethod
    def of(cls, parts: list[Part]) -> Tally:
        tally = cls()
        for chunk, index, read in parts:
            read(chunk, index, tally)
        if tally.fractional:
            tally.moved = 0.0
        return tally


class Chunk:
    """A block of slots on a device. Once it is full and on its way to the host, it gives its memory back."""

    def __init__(self, device: torch.device, size: int) -> None:
        with torch.inference_mode(False):
            self.words = torch.zeros(size, WORDS, dtype=torch.int64, device=device)
            self.host = torch.full((size, WORDS), -1, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")
        self.size, self.used, self.sent = size, 0, 0
        self._is_retired = False
        self._fields: dict[tuple[int, torch.dtype, int], torch.Tensor] = {}
        self._read: dict[Any, list[Any]] = {}

    def field(self, word: int, dtype: torch.dtype, length: int = 1) -> torch.Tensor:
        """One field of every slot, on the device."""
        if (field := self._fields.get(key := (word, dtype, length))) is None:
            with torch.inference_mode(False):
                field = self._fields[key] = _field(self.words, *key)
        return field

    def send(self) -> None:
        """Start a copy to the host. It runs after the kernels that fill these slots, as they share a stream."""
        if self.sent < self.used:
            self.host[self.sent : self.used].copy_(self.words[self.sent : self.used], non_blocking=True)
            self.sent = self.used
        if self.sent == self.size and not self._is_retired:
            # The allocator lends this memory only to later work of the same stream, which comes after the copy.
            self.words, self._is_retired = self.words.new_empty(0), True
            self._fields.clear()

    def receive(self) -> None:
        """Copy the slots to the host, unless they are there. The device must have finished its work."""
        self._read.clear()
        if self.sent < self.used:
            self.host[self.sent : self.used].copy_(self.words[self.sent : self.used])

    def abandon(self) -> None:
        """Freeing pinned memory records a CUDA event, which aborts the process once the context has ended."""
        self._read.clear()
        if self.words.is_cuda:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.host))

    def read(self, word: int, dtype: torch.dtype, length: int = 1) -> list[Any]:
        """One field of every slot, from the host's copy."""
        if (numbers := self._read.get(key := (word, dtype, length))) is None:
            field = _field(self.host[: self.used], *key)
            numbers = self._read[key] = typical_of(field) if word == SAMPLES else field.tolist()
        return numbers

    def has_arrived(self, index: int) -> bool:
        return self.read(WORDS - 1, torch.int64)[index] == [0]


# A slot, and the function that adds its numbers to a tally.
Part = tuple[Chunk, int, Callable[[Chunk, int, Tally], None]]


class StreamBuffer:
    """The slots of one stream. Nothing in it is used on another stream, so no stream waits for another.

    `bytes_in_use` is the most memory that the device has been seen to hold.
    """

    def __init__(self, device: torch.device, chunk_size: int) -> None:
        self.device = device
        self.chunks = [Chunk(device, chunk_size)]
        self.sample_offsets: dict[Any, torch.Tensor] = {}
        self.bytes_in_use = 0

    def new_slot(self) -> tuple[Chunk, int]:
        """The slot before it must have had all its kernels launched."""
        chunk = self.chunks[-1]
        if chunk.used == chunk.size or chunk.used - chunk.sent >= TRICKLE:
            self.send()
        if chunk.used == chunk.size:
            self.chunks.append(chunk := Chunk(self.device, chunk.size))
        chunk.used += 1
        return chunk, chunk.used - 1

    def send(self) -> None:
        if self.device.type in ("cuda", "cpu"):  # Elsewhere there may be no pinned memory, and the copy would wait.
            self.chunks[-1].send()

    def receive(self) -> None:
        """Wait once for every stream of the device, and have all slots on the host."""
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)
        for chunk in self.chunks:
            chunk.receive()


def _field(words: torch.Tensor, word: int, dtype: torch.dtype, length: int) -> torch.Tensor:
    return words.view(dtype).narrow(1, word * 8 // dtype.itemsize, length)
