"""The tensors of a `Rewind`: those that came from outside the step, with their gradients and copies of their values."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import ExitStack

import torch
from torch import nn

from ..analysis.words import size
from ..runtime.internals.dispatcher import unobserved
from ..runtime.internals.storage import address_of, is_dense
from ..runtime.memory import host
from ..runtime.memory.shelf import can_be_shelved

_LARGEST_BATCH = 2**26  # Bytes. A larger tensor is a whole dataset, which stays as it is.


class WillNotFit(RuntimeError):
    """The host has no room for a copy."""


def check_room(tensors: Iterable[torch.Tensor]) -> None:
    """Raise `WillNotFit` unless the host has room for a copy of these."""
    needed = sum(tensor.numel() * tensor.itemsize for tensor in tensors)
    free = host.free_share()
    if needed > free:
        raise WillNotFit(
            f"a copy of the weights and their state takes {size(needed)} of memory, "
            f"and this process's share of the host is {size(free)}"
        )


class KeptTensors:
    """Knows the tensors that a step reads. Only those that were also copied get their old values in a replay."""

    def __init__(self) -> None:
        self._met: dict[int, torch.Tensor] = {}
        self._by_address: dict[int, torch.Tensor] = {}  # Those to copy when they, or views of them, are written.
        self._gradients: list[tuple[torch.Tensor, torch.Tensor | None]] = []  # Each leaf, and the `.grad` that it had.
        self._copies: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def knows(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._met

    def weights(self) -> list[torch.Tensor]:
        return [tensor for tensor in self._met.values() if isinstance(tensor, nn.Parameter)]

    def leaves(self) -> list[torch.Tensor]:
        """Those that get a gradient."""
        return [leaf for leaf, _ in self._gradients]

    def copies(self) -> list[torch.Tensor]:
        return [copy for _, copy in self._copies.values()]

    def meet(self, tensor: torch.Tensor, lasts: bool) -> None:
        """Note a new tensor. For a rewind that `lasts`, copy its gradient, and a batch, which a loader may refill."""
        self._met[id(tensor)] = tensor
        if lasts and is_dense(tensor):
            self._by_address.setdefault(address_of(tensor), tensor)
        if tensor.is_leaf and tensor.requires_grad:
            self._gradients.append((tensor, _kept_gradient(tensor, lasts)))
        elif lasts and not isinstance(tensor, nn.Parameter) and tensor.nbytes <= _LARGEST_BATCH:
            self.copy([tensor])

    def copy(self, tensors: Iterable[torch.Tensor]) -> None:
        """Copy these to the host. The first copy of a tensor is the one that counts."""
        for tensor in tensors:
            if id(tensor) not in self._copies and is_dense(tensor) and tensor.is_leaf and not tensor.is_inference():
                self._copies[id(tensor)] = tensor, tensor.detach().to("cpu", copy=True)

    def copy_all(self) -> None:
        """Copy the weights and the batch, or raise `WillNotFit`."""
        dense = [tensor for tensor in self._met.values() if is_dense(tensor)]
        wanted = [tensor for tensor in dense if tensor.requires_grad or tensor.nbytes <= _LARGEST_BATCH]
        check_room(tensor for tensor in wanted if id(tensor) not in self._copies)
        self.copy(wanted)

    def copy_memory_of(self, targets: Iterable[torch.Tensor]) -> None:
        """Copy the tensors that share their memory with these."""
        found = [self._by_address.get(address_of(target)) for target in targets if is_dense(target)]
        self.copy(tensor for tensor in found if tensor is not None)

    def has_copy(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._copies

    def add_copy(self, tensor: torch.Tensor, copy: torch.Tensor) -> None:
        self._copies[id(tensor)] = tensor, copy

    def restore_values(self, stack: ExitStack, in_place: bool) -> None:
        """Until `stack` closes, each tensor that was copied has its old values.

        `in_place`: the device has no room for a second set of weights, so their present values wait on the host.
        """
        for tensor, copy in self._copies.values():
            is_alike = (tensor.shape, tensor.dtype) == (copy.shape, copy.dtype)
            if in_place and is_alike and isinstance(tensor, nn.Parameter) and can_be_shelved(tensor):
                stack.callback(_write, tensor.data, host.stored(tensor.data))
                tensor.data.copy_(copy, non_blocking=tensor.is_cuda)
            else:
                stack.callback(setattr, tensor, "data", tensor.data)
                tensor.data = host.moved(copy, tensor.device)

    def set_gradients_aside(self, stack: ExitStack) -> None:
        """Until `stack` closes, the loop's own gradients are out of the leaves."""
        for leaf, _ in self._gradients:
            stack.callback(setattr, leaf, "grad", leaf.grad)
            leaf.grad = None

    def give_gradients(self) -> None:
        """Give each leaf a new copy of the gradient that the step found."""
        for leaf, gradient in self._gradients:
            if gradient is not None:
                layout = torch.preserve_format if gradient.dim() else torch.contiguous_format
                leaf.grad = host.moved(gradient, leaf.device).expand_as(leaf).clone(memory_format=layout)


def _kept_gradient(leaf: torch.Tensor, lasts: bool) -> torch.Tensor | None:
    gradient = leaf.grad
    if gradient is None:
        return None
    if lasts:
        return gradient.detach().to("cpu", copy=True)
    # A copy would cost every watched step. A replay starts from zero, and so shows this step's own gradients.
    return torch.zeros((), dtype=gradient.dtype)


def _write(tensor: torch.Tensor, values: torch.Tensor) -> None:
    with unobserved():
        host.wait_for_copies()
        tensor.copy_(values, non_blocking=tensor.is_cuda)
