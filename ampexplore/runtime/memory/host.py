"""Copies tensors to the host without waiting for the device, and bounds how much of the host they take."""

from __future__ import annotations

import math
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch

from ...analysis.words import size
from ...errors import MemoryShortage, NoRoom
from ..internals import ranks
from ..internals.devices import release_pinned_memory
from ..internals.storage import storage_of

_SHARE_OF_FREE = 0.8  # The rest is for data loaders, and for our own work on what is stored.
_DEVICES_OF_A_HOST = 8
_CGROUP = Path("/sys/fs/cgroup")


class _Ledger:
    """The bytes of the copies that are alive, and the most that they may be."""

    held = 0
    limit = math.inf


_sending: set[torch.device] = set()


def sent(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor on the host. Its values are there only after `wait_for_copies`."""
    if not tensor.is_cuda:  # Elsewhere there may be no pinned memory, without which the copy must wait.
        return tensor.cpu()
    copy = tensor.to("cpu", non_blocking=True)
    _sending.add(tensor.device)
    return copy


def moved(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """The tensor on a device. A copy to a GPU does not make Python wait, and one to the host does."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def wait_for_copies() -> None:
    """Wait until all that was `sent` has arrived. It costs nothing if nothing is on its way."""
    while _sending:
        torch.accelerator.synchronize(_sending.pop())


def read_later(*numbers: torch.Tensor) -> Callable[[], list[float]]:
    """Start reading tensors of one element each. The first of many readings to be asked for waits for them all."""
    copy = sent(torch.stack(numbers))

    def read() -> list[float]:
        wait_for_copies()
        return copy.tolist()

    return read


def stored(tensor: torch.Tensor) -> torch.Tensor:
    """Send a tensor that may be large. Raises `NoRoom` if it would exceed this process's share of the host."""
    if tensor.is_cpu:
        return tensor
    nbytes = tensor.numel() * tensor.itemsize
    if tensor.is_cuda:
        nbytes = 1 << max(nbytes - 1, 0).bit_length()  # Torch pins memory in powers of two.
    check_room(nbytes)
    return _entered(sent(tensor), nbytes)


def counted(tensor: torch.Tensor) -> torch.Tensor:
    """Count a new tensor of the host among those that are `stored`."""
    nbytes = tensor.numel() * tensor.itemsize
    check_room(nbytes)
    return _entered(tensor, nbytes)


def check_room(nbytes: int) -> None:
    """Raise `NoRoom` unless the host can take this much more."""
    if _Ledger.held + nbytes > _Ledger.limit:
        reason = f"the device is full, and so is this process's share of the host ({size(int(_Ledger.limit))})"
        raise NoRoom(MemoryShortage(reason, host_can_help=False))


@contextmanager
def bounded() -> Iterator[None]:
    """Within the block, what is `stored` may take only this process's share of the memory that is free now."""
    before, _Ledger.limit = _Ledger.limit, _Ledger.held + free_share()
    try:
        yield
    finally:
        _Ledger.limit = before
        release_pinned_memory()


def free_share() -> int:
    """The bytes that this process may take, if all ranks on this host take as many."""
    free = min(psutil.virtual_memory().available, _free_in_container())
    return int(_SHARE_OF_FREE * free / _local_ranks())


def _entered(tensor: torch.Tensor, nbytes: int) -> torch.Tensor:
    storage = storage_of(tensor)
    _Ledger.held += nbytes
    weakref.finalize(tensor if storage is None else storage, _release, nbytes)
    return tensor


def _release(nbytes: int) -> None:
    _Ledger.held -= nbytes


def _free_in_container() -> float:
    """A container's limit is not in the figures of the machine. The files that it has cached can be dropped."""
    try:
        limit, used = (int((_CGROUP / name).read_text()) for name in ("memory.max", "memory.current"))
        counters = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
    except (OSError, ValueError):
        return math.inf
    return limit - used + int(counters.get("inactive_file", 0))


def _local_ranks() -> int:
    """torchrun says how many there are. Under another launcher, this rank may not see the devices of the others."""
    if (given := os.environ.get("LOCAL_WORLD_SIZE", "")).isdecimal():
        return max(1, int(given))
    world_size = ranks.position()[1] if ranks.has_peers() else 1
    if world_size == 1:
        return 1
    return min(world_size, max(torch.accelerator.device_count(), _DEVICES_OF_A_HOST))
