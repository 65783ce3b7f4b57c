"""A set of tensors that keeps none of them alive, and that their views belong to."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ..internals.modes import torch_function_off
from ..internals.ops import tensors_among
from ..internals.storage import storage_of


class TensorSet:
    """A tensor is known by its storage, so that views and `.data` follow.

    It is also known as an object, since a replay lends it another storage with its earlier contents.
    """

    def __init__(self) -> None:
        self._storages = WeakIdKeyDictionary()
        self._objects = WeakIdKeyDictionary()

    def __bool__(self) -> bool:
        return bool(self._storages or self._objects)

    def __contains__(self, tensor: Any) -> bool:
        if not self or not isinstance(tensor, torch.Tensor):
            return False
        with torch_function_off():
            storage = storage_of(tensor)
            return storage is not None and (storage in self._storages or tensor in self._objects)

    def add_results(self, results: Any, operands: list[torch.Tensor]) -> None:
        """Add what a call has made. An operand that it has written or viewed stays in or out, as it was."""
        with torch_function_off():
            for result in tensors_among([results]):
                if (storage := storage_of(result)) is None:
                    continue
                base = next((operand for operand in operands if storage_of(operand) is storage), None)
                if base is None:
                    self._storages[storage] = None
                if base is None or (base is not result and base in self):
                    self._objects[result] = None

    def discard(self, tensor: torch.Tensor) -> None:
        with torch_function_off():
            if (storage := storage_of(tensor)) is not None:
                self._storages.pop(storage, None)
            self._objects.pop(tensor, None)

    def note_new_data(self, tensor: torch.Tensor, data: torch.Tensor) -> None:
        """The code sets `tensor.data = data`, which is how a module moves its weights."""
        if self._objects and data not in self:
            with torch_function_off():
                self._objects.pop(tensor, None)
