"""A program that runs from the state of an earlier moment, however far training has moved on."""

from __future__ import annotations

import signal
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import nn

from ..internals.dispatcher import unobserved
from ..memory import host
from ..memory.shelf import can_be_shelved
from .interrupts import handled_signals, signals_held
from .program import Isolation, Leftovers, Program


class Restorable(Protocol):
    def restored(self, in_place: bool = False) -> AbstractContextManager[None]: ...

    def give_gradients(self) -> None:
        """Within `restored`, put back the gradients that the step found."""

    def leftovers(self) -> Leftovers: ...


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SnapshotProgram(Program):
    """A program that always runs from its snapshot, and so never goes stale."""

    snapshot: Restorable

    def fingerprinted(self) -> Program:
        return self

    def leftovers(self) -> Leftovers:
        return self.snapshot.leftovers()

    @contextmanager
    def isolated(self) -> Iterator[Isolation]:
        with (
            signals_held(_handled_by_the_user()),
            self.snapshot.restored(in_place=self.room.stores_on_host),
            super().isolated() as isolation,
        ):
            self.snapshot.give_gradients()  # Only now, or the undo journal would keep them after `zero_grad`.
            yield isolation


def _handled_by_the_user() -> list[int]:
    """Python's own handler only raises, and one that holds its signal already is a method of a dict."""
    return [number for number in handled_signals() if not isinstance(signal.getsignal(number), type(len))]


def give_contents(stack: ExitStack, tensor: torch.Tensor, contents: torch.Tensor, in_place: bool) -> None:
    """Until `stack` closes, the tensor has these values.

    `in_place`: the device has no room for a second set of weights, so their present values wait on the host.
    """
    is_alike = (tensor.shape, tensor.dtype) == (contents.shape, contents.dtype)
    if in_place and is_alike and isinstance(tensor, nn.Parameter) and can_be_shelved(tensor):
        stack.callback(_write, tensor.data, host.stored(tensor.data))
        tensor.data.copy_(contents, non_blocking=tensor.is_cuda)
    else:
        stack.callback(setattr, tensor, "data", tensor.data)
        tensor.data = host.moved(contents, tensor.device)


def _write(tensor: torch.Tensor, contents: torch.Tensor) -> None:
    with unobserved():
        host.wait_for_copies()
        tensor.copy_(contents, non_blocking=tensor.is_cuda)
