"""Keeps what one training step started from, so that it can run again after training has moved on."""

from __future__ import annotations

import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import torch
from torch import nn

from ..emulation import emulated_devices
from ..internals.dispatcher import unobserved
from ..internals.ops import Args, Kwargs
from ..internals.storage import is_dense
from ..internals.structures import map_tensors
from ..memory import host
from ..memory.shelf import can_be_shelved
from . import request
from .generators import generator_types, rewinder
from .global_state import GlobalState
from .interrupts import CleanUp
from .program import Isolation, Leftovers, Program

_PLAIN = (bool, int, float, str, types.NoneType, torch.Tensor)
_SMALL = 2**16


class Restorable(Protocol):
    def restored(self, in_place: bool = False) -> AbstractContextManager[None]: ...

    def give_gradients(self) -> None:
        """Within `restored`, put back the gradients that the step found."""

    def leftovers(self) -> Leftovers: ...


class BufferCopies:
    """Forward may write its buffers. Large ones, such as masks, are copied again only once they have changed."""

    def __init__(self) -> None:
        self._copies: dict[int, tuple[torch.Tensor, int, torch.Tensor]] = {}

    def take(self, modules: list[nn.Module]) -> list[tuple[torch.Tensor, torch.Tensor]]:
        earlier, self._copies = self._copies, {}
        for buffer in (buffer for module in modules for buffer in module._buffers.values()):
            if buffer is None or nn.parameter.is_lazy(buffer) or not is_dense(buffer) or buffer.is_inference():
                continue
            entry = earlier.get(id(buffer))
            # Batch norm writes its statistics without counting a version.
            if entry is None or entry[1] != buffer._version or buffer.numel() <= _SMALL:
                entry = buffer, buffer._version, buffer.detach().clone()
            self._copies[id(buffer)] = entry
        return [(buffer, copy) for buffer, _, copy in self._copies.values()]


class StepSnapshot:
    """Taken before every step, so it is cheap: the weights are copied only when `keep_weights` is called."""

    def __init__(
        self, fn: Any, args: Args, kwargs: Kwargs, modules: list[nn.Module], device: str, buffers: BufferCopies
    ) -> None:
        self._fn, self._rules = fn, next(iter(emulated_devices), None)  # As under `ampexplore run --rules`.
        self._dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        with torch.autocast(device, enabled=False) if self._dtype else nullcontext():  # A replay opens its own region.
            self._global_state = GlobalState(device)
        with unobserved():
            self._inputs = _copied((args, kwargs))
            self._contents = buffers.take(modules)
        owners = [*modules, *([fn.__self__] if isinstance(fn, types.MethodType) else [fn])]
        tables = [getattr(owner, "__dict__", None) for owner in owners] + [module._buffers for module in modules]
        self._attributes = [(table, table.copy()) for table in tables if isinstance(table, dict)]
        # A function may take its batch, or the number of the step, from the loop's variables.
        self._cells, self._globals = [], []
        if isinstance(fn, types.FunctionType):
            self._cells = [(cell, thing) for cell in fn.__closure__ or () for thing in _contents(cell)]
            self._globals = [(name, fn.__globals__[name]) for name in fn.__code__.co_names if name in fn.__globals__]
        variables = [thing for _, thing in (*self._cells, *self._globals)]
        near = [args, kwargs.values(), variables, *(table.values() for _, table in self._attributes)]
        kinds = frozenset(generator_types())
        self._generators = [(one, rewinder(one)) for group in near for one in group if type(one) in kinds]

    def keep_weights(self, weights: Iterable[torch.Tensor]) -> None:
        """The copies are on the host: an accelerator has no room to spare."""
        with unobserved():
            self._contents += [(weight, weight.detach().to("cpu", copy=True)) for weight in weights]

    def program(self, loss: Callable[[Any], torch.Tensor] | None, loss_scale: float, was_compiled: bool) -> Program:
        """With no `loss`, only forward runs."""
        with self.restored():
            plain = request.prepare(
                self._fn,
                *self._inputs,
                dtype=self._dtype,
                mode="train" if loss else "no_grad",
                rules=self._rules,
                loss=loss,
                loss_scale=loss_scale,
                autocast=self._dtype is not None,
            )
        plain = replace(plain, global_state=self._global_state, was_compiled=was_compiled)
        return SnapshotProgram(**vars(plain), snapshot=self)

    def give_gradients(self) -> None:
        """A watched step starts with none."""

    def leftovers(self) -> Leftovers:
        return Leftovers([], [tensor for tensor, _ in self._contents])

    @contextmanager
    def restored(self, in_place: bool = False) -> Iterator[None]:
        """Within the block the user's own objects are as they were; afterwards, as they are now."""
        with CleanUp() as stack:
            for table, then in self._attributes:
                for name, thing in then.items():
                    if isinstance(thing, _PLAIN) and not name.startswith("_compiled"):
                        _set_for_now(stack, table, name, thing)
            for name, thing in self._globals:
                _set_for_now(stack, self._fn.__globals__, name, thing)
            for cell, thing in self._cells:
                now = _contents(cell)
                stack.callback(setattr if now else delattr, cell, "cell_contents", *now)
                cell.cell_contents = thing
            with unobserved():
                for generator, rewind in self._generators:
                    stack.callback(rewinder(generator))
                    rewind()
                for tensor, contents in self._contents:
                    if tensor.is_leaf:
                        stack.callback(setattr, tensor, "grad", tensor.grad)
                        tensor.grad = None
                    give_contents(stack, tensor, contents, in_place)
            yield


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
        with self.snapshot.restored(in_place=self.room.stores_on_host), super().isolated() as isolation:
            self.snapshot.give_gradients()  # Only now, or the undo journal would keep them after `zero_grad`.
            yield isolation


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


def _set_for_now(stack: ExitStack, table: dict[str, Any], name: str, thing: Any) -> None:
    stack.callback(partial(table.__setitem__, name, table[name]) if name in table else partial(table.pop, name, None))
    table[name] = thing


def _contents(cell: types.CellType) -> list[Any]:
    """Nothing, for a variable that is unbound."""
    return [] if cell == types.CellType() else [cell.cell_contents]


def _copied(inputs: Any) -> Any:
    """A loader may fill the same tensors with the next batch."""
    copies: dict[int, torch.Tensor] = {}

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        if isinstance(tensor, nn.Parameter):
            return tensor
        if id(tensor) not in copies:
            copies[id(tensor)] = tensor.detach().clone().requires_grad_(tensor.requires_grad)
        return copies[id(tensor)]

    return map_tensors(copy, inputs, objects=0)
