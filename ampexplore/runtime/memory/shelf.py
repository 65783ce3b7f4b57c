"""Keeps tensors on the host for a while, with one copy for all that lie in the same memory."""

from __future__ import annotations

from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from ..internals.storage import is_dense, storage_id
from ..internals.tensors import is_zero_tensor
from ..internals.transforms import is_wrapped
from . import host


class Shelved(NamedTuple):
    """`memory` is flat, and reaches from the tensor's first element to its last. `stream` is copying it."""

    memory: torch.Tensor
    size: torch.Size
    stride: tuple[int, ...]
    device: torch.device
    stream: torch.Stream | None

    def on_host(self) -> torch.Tensor:
        """Its values are there only after `host.wait_for_copies`."""
        return self.memory.as_strided(self.size, self.stride)

    def on_device(self) -> torch.Tensor:
        """A new copy. The device makes it after the first has ended, so Python need not wait."""
        if self.stream is not None and self.stream != (current := torch.accelerator.current_stream(self.device)):
            current.wait_stream(self.stream)
        return self.memory.to(self.device, non_blocking=self.stream is not None).as_strided(self.size, self.stride)


class Shelf:
    """Its owner must call `forget` for each tensor that is about to be written."""

    def __init__(self) -> None:
        # The weak reference keeps another storage from getting the same address.
        self._copies: dict[int, tuple[StorageWeakRef, WeakValueDictionary[Any, torch.Tensor]]] = {}

    def put(self, tensor: torch.Tensor, shares: bool = True) -> Shelved:
        """`shares=False` is for memory that a kernel may write unseen."""
        extent = _extent(tensor)
        if extent > 2 * tensor.numel():  # A column of a matrix would take all of it along.
            tensor, extent, shares = tensor.contiguous(), tensor.numel(), False
        copies = self._copies_of(tensor) if shares else {}
        key = tensor.storage_offset(), extent, tensor.dtype
        if (memory := copies.get(key)) is None:
            memory = copies[key] = host.stored(tensor.detach().as_strided((extent,), (1,)))
        stream = torch.accelerator.current_stream(tensor.device) if tensor.is_cuda else None
        return Shelved(memory, tensor.shape, tensor.stride(), tensor.device, stream)

    def forget(self, address: int | None) -> None:
        if address is not None:
            self._copies.pop(address, None)

    def _copies_of(self, tensor: torch.Tensor) -> Any:
        storage = tensor.untyped_storage()
        if storage_id(storage) not in self._copies:
            self._copies[storage_id(storage)] = StorageWeakRef(storage), WeakValueDictionary()
        return self._copies[storage_id(storage)][1]


def can_be_shelved(tensor: torch.Tensor) -> bool:
    """Whether it is an accelerator's tensor that is no more than its elements."""
    if tensor.is_cpu or tensor.is_meta or not is_dense(tensor) or is_wrapped(tensor):
        return False
    if tensor.is_quantized or tensor.is_conj() or tensor.is_neg() or is_zero_tensor(tensor):
        return False
    return tensor.numel() > 0 and tensor.untyped_storage().nbytes() > 0


def _extent(tensor: torch.Tensor) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
