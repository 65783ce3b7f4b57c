"""Keeps what autograd saves for backward off the device."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NamedTuple

import torch

from ..runtime.internals.autograd import saving_hooks_off
from ..runtime.internals.dispatcher import unobserved
from ..runtime.internals.hook_points import hook
from ..runtime.internals.storage import address_of
from ..runtime.internals.tensors import version_of
from ..runtime.memory.shelf import Shelf, can_be_shelved
from ..runtime.program.undo import Undo
from .sites import in_backward
from .stand_ins import StandIns


class _Packed(NamedTuple):
    """`witness` counts the writes into the saved tensor, which had seen `version` of them."""

    fetch: Callable[[], torch.Tensor]
    witness: torch.Tensor
    version: int


class SavedOnHost:
    """Activations go to the host. The upcast values of a weight are dropped, and made again in backward.

    `has_kernels`: the code may write a tensor unseen, so a copy that was made earlier cannot be used again.
    """

    def __init__(self, undo: Undo, stand_ins: StandIns | None, has_kernels: bool) -> None:
        self._undo, self._stand_ins, self._shares = undo, stand_ins, not has_kernels
        self._shelf = Shelf()

    def hook(self, stack: ExitStack) -> None:
        @hook(stack, "torch.autograd.graph.disable_saved_tensors_hooks")
        @contextmanager
        def disable(stock: Any, message: str) -> Iterator[None]:
            """`torch.func.grad` refuses to run under any hooks, so ours step aside."""
            with saving_hooks_off(self._pack), stock(message):
                yield

    def active(self) -> AbstractContextManager[None]:
        return torch.autograd.graph.saved_tensors_hooks(self._pack, _unpack)

    def before_write(self, tensor: torch.Tensor) -> None:
        self._shelf.forget(address_of(tensor))

    def _pack(self, tensor: torch.Tensor) -> _Packed:
        with unobserved():
            witness = tensor.detach()
            if fetch := self._moved(tensor):
                witness.data = tensor.new_empty(0)
            return _Packed(fetch or witness.detach, witness, version_of(tensor))

    def _moved(self, tensor: torch.Tensor) -> Callable[[], torch.Tensor] | None:
        """None for a tensor that would stay on the device anyway, or that backward is about to read."""
        if not can_be_shelved(tensor):
            return None
        if self._stand_ins and (make := self._stand_ins.maker_of(tensor)):
            return make
        if in_backward() or not tensor.dim() or not self._undo.is_new(tensor):
            return None
        return self._shelf.put(tensor, self._shares).on_device


def _unpack(packed: _Packed) -> torch.Tensor:
    """Under hooks autograd leaves out its own check, and a rerun must fail where the step does."""
    with unobserved():
        if version_of(packed.witness) != packed.version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation"
            )
        return packed.fetch()
