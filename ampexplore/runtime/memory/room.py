"""How much room a program's reruns have on its device."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum

import torch

from ...errors import DEVICE_IS_FULL, HOST_IS_FULL, MemoryShortage, NoRoom, says_out_of_memory
from ..internals import frames

_USUAL_PIECE, _LEAST_PIECE = 2**24, 2**12  # Elements.
_STEP_BYTES_PER_ELEMENT = 1024  # An element's temporaries take up to 40 bytes, so a piece's take 4% of the step.


class Level(IntEnum):
    """Each level needs less of the device than the one before, and more time.

    - `AMPLE`: everything stays on the device.
    - `TIGHT`: the device computes, and the host keeps saved tensors, gradients and outputs. A weight is upcast only
      for the call that reads it.
    - `FULL`: the float32 run computes on the host too.
    """

    AMPLE = 0
    TIGHT = 1
    FULL = 2


@dataclass(slots=True)
class Room:
    """Shared by all variants of a program.

    `was_tight_for_capture`: the capture itself fitted only with the gradients of earlier steps set aside.
    """

    level: Level = Level.AMPLE
    was_tight_for_capture: bool = False

    @property
    def stores_on_host(self) -> bool:
        return self.level >= Level.TIGHT

    @property
    def computes_on_host(self) -> bool:
        return self.level is Level.FULL


class _Shortage:
    """What the analysis that is running has found, for code that knows no program."""

    piece_size = _USUAL_PIECE
    room = Room()  # That of its program, which alone holds the level.


def piece_size() -> int:
    """How many elements our own arithmetic may work on at a time, on an accelerator."""
    return _Shortage.piece_size


def is_full() -> bool:
    """Whether the device may lack room even for one weight in float32."""
    return _Shortage.room.computes_on_host


@contextmanager
def short_of_room(room: Room, step_bytes: int) -> Iterator[None]:
    """Within the block, `is_full` answers for this room, and our temporaries are small beside a step of this size."""
    before = _Shortage.piece_size, _Shortage.room
    _Shortage.piece_size = min(_USUAL_PIECE, max(_LEAST_PIECE, step_bytes // _STEP_BYTES_PER_ELEMENT))
    _Shortage.room = room
    try:
        yield
    finally:
        _Shortage.piece_size, _Shortage.room = before


def free_bytes(device: torch.device) -> int | None:
    """What torch could still allocate on an accelerator, or None if its backend does not say."""
    try:
        unused = torch.accelerator.memory_reserved(device) - torch.accelerator.memory_allocated(device)
        return torch.accelerator.get_memory_info(device)[0] + unused
    except RuntimeError:
        return None


def shortage_in(error: BaseException | None) -> MemoryShortage | None:
    """Which memory ran out, if that is what an exception or one of its causes says."""
    for link in frames.causes(error) if error else ():
        if isinstance(link, NoRoom):
            return link.shortage
        if says_out_of_memory(type(link).__name__, str(link)):
            is_hosts = isinstance(link, MemoryError) or "DefaultCPUAllocator" in str(link)
            return HOST_IS_FULL if is_hosts else DEVICE_IS_FULL
    return None
