"""Keeps what one training step started from, so that it can run again after training has moved on."""

from __future__ import annotations

import types
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from ..emulation import emulated_devices
from ..internals.compat import C
from ..internals.dispatcher import unobserved
from ..internals.ops import Args, Kwargs
from ..internals.storage import is_dense
from ..internals.structures import map_tensors
from . import request
from .global_state import GlobalState
from .program import Isolation, Program

_PLAIN = (bool, int, float, str, types.NoneType, torch.Tensor)
_SMALL = 2**16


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
        self._variables = _variables(fn)
        near = [
            args,
            kwargs.values(),
            [thing for _, thing in self._variables],
            *(t.values() for _, t in self._attributes),
        ]
        self._generators = [(one, one.get_state()) for group in near for one in group if type(one) is C.Generator]

    def keep_weights(self, weights: Iterable[torch.Tensor]) -> None:
        """The copies are on the host: an accelerator has no room to spare."""
        with unobserved():
            self._contents += [(weight, weight.detach().to("cpu", copy=True)) for weight in weights]

    def program(self, loss: Callable[[Any], torch.Tensor], loss_scale: float, was_compiled: bool) -> Program:
        with self.restored():
            plain = request.prepare(
                self._fn,
                *self._inputs,
                dtype=self._dtype,
                mode="train",
                rules=self._rules,
                loss=loss,
                loss_scale=loss_scale,
                autocast=self._dtype is not None,
            )
        plain = replace(plain, global_state=self._global_state, was_compiled=was_compiled)
        return SnapshotProgram(**vars(plain), snapshot=self)

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Within the block the user's own objects are as they were; afterwards, as they are now."""
        with ExitStack() as stack:
            for table, then in self._attributes:
                for name, thing in then.items():
                    if isinstance(thing, _PLAIN) and not name.startswith("_compiled"):
                        _set_for_now(stack, _DictCell(table, name), thing)
            for cell, thing in self._variables:
                _set_for_now(stack, cell, thing)
            with unobserved():
                for generator, state in self._generators:
                    stack.callback(generator.set_state, generator.get_state())
                    generator.set_state(state)
                for tensor, contents in self._contents:
                    if tensor.is_leaf:
                        stack.callback(setattr, tensor, "grad", tensor.grad)
                        tensor.grad = None
                    stack.callback(setattr, tensor, "data", tensor.data)
                    tensor.data = contents.to(tensor.device)
            yield


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SnapshotProgram(Program):
    """A program that always runs from its snapshot, and so never goes stale."""

    snapshot: StepSnapshot

    def arguments(self) -> Any:
        return pytree.tree_map(lambda leaf: leaf, super().arguments())  # Code may pop from its batch.

    def fingerprinted(self) -> Program:
        return self

    @contextmanager
    def isolated(self) -> Iterator[Isolation]:
        with self.snapshot.restored(), super().isolated() as isolation:
            yield isolation


class _DictCell:
    """An entry of a dict, used as a closure's cell is."""

    def __init__(self, table: MutableMapping[str, Any], name: str) -> None:
        self._table, self._name = table, name

    @property
    def cell_contents(self) -> Any:
        if self._name not in self._table:
            raise ValueError("Cell is empty")
        return self._table[self._name]

    @cell_contents.setter
    def cell_contents(self, thing: Any) -> None:
        self._table[self._name] = thing

    @cell_contents.deleter
    def cell_contents(self) -> None:
        self._table.pop(self._name, None)


def _set_for_now(stack: ExitStack, cell: Any, thing: Any) -> None:
    try:
        stack.callback(setattr, cell, "cell_contents", cell.cell_contents)
    except ValueError:
        stack.callback(delattr, cell, "cell_contents")
    cell.cell_contents = thing


def _variables(fn: Any) -> list[tuple[Any, Any]]:
    """A function may take its batch, or the number of the step, from the loop's variables."""
    if not isinstance(fn, types.FunctionType):
        return []
    cells: list[Any] = [*(fn.__closure__ or ()), *(_DictCell(fn.__globals__, name) for name in fn.__code__.co_names)]
    found = []
    for cell in cells:
        with suppress(ValueError):  # Empty.
            found.append((cell, cell.cell_contents))
    return found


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
