"""Moves tensors of the user's that no rerun reads off the device, and back when the reruns have ended."""

from __future__ import annotations

import gc
from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack

import torch

from ..internals.dispatcher import unobserved
from ..internals.storage import address_of, count_tensors_in
from ..internals.tensors import base_of
from . import host
from .shelf import can_be_shelved


def park(stack: ExitStack, tensors: Iterable[torch.Tensor], gradients_of: Iterable[torch.Tensor] = ()) -> None:
    """Until `stack` closes, these tensors are on the host, and those of `gradients_of` have no `grad`.

    A tensor stays where it is if something else shares its memory, since the two would come back apart.
    """
    with unobserved():
        idle = list(tensors)
        for leaf in gradients_of:
            if leaf.is_leaf and leaf.grad is not None:
                idle.append(leaf.grad)
                stack.callback(setattr, leaf, "grad", leaf.grad)
                leaf.grad = None
        groups = [group for group in _by_memory(idle) if _is_all_that_shares(group)]
        if groups and not _has_cuda_graphs():
            for group in groups:
                device = group[0].device
                copy = host.stored(bytes_of(group[0].untyped_storage()))
                stack.callback(_bring_back, group, copy, device)
                _point_at(group, copy)
            host.wait_for_copies()


def bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _by_memory(tensors: list[torch.Tensor]) -> list[list[torch.Tensor]]:
    groups: dict[int, dict[int, torch.Tensor]] = defaultdict(dict)
    for tensor in filter(can_be_shelved, tensors):
        for member in (tensor, base_of(tensor)):
            if member is not None:
                groups[address_of(tensor)][id(member)] = member
    return [list(group.values()) for group in groups.values()]


def _is_all_that_shares(group: list[torch.Tensor]) -> bool:
    storage = group[0].untyped_storage()
    is_plain = all(can_be_shelved(tensor) and not tensor.requires_grad for tensor in group)
    return is_plain and count_tensors_in(storage) == len(group)


def _has_cuda_graphs() -> bool:
    """A graph holds addresses, and a tensor comes back at another."""
    return any(issubclass(type(thing), torch.cuda.CUDAGraph) for thing in gc.get_objects())


def _point_at(group: list[torch.Tensor], memory: torch.Tensor) -> None:
    for tensor in group:
        with torch.inference_mode(tensor.is_inference()):
            empty = torch.empty(0, dtype=tensor.dtype, device=memory.device)
            tensor.data = empty.set_(memory.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())


def _bring_back(group: list[torch.Tensor], copy: torch.Tensor, device: torch.device) -> None:
    with unobserved():
        _point_at(group, host.moved(copy, device))
