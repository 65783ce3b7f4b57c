"""Follows what a run does to the weights, the buffers, the optimizers' state and its inputs, in all elements."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ..model.accuracy import CallSite
from ..model.dtypes import name_of
from ..model.sketches import Sketch
from ..rerun.changes import Stored, in_inputs, in_modules, in_optimizer
from ..runtime.internals.storage import address_of
from ..runtime.memory import host
from ..runtime.program.names import Names
from ..runtime.stats.distance import at_least_float32
from ..runtime.stats.projection import project, rows_of_zeros
from ..runtime.stats.ranges import has_plain_values
from .whole import Whole

Lookup = Callable[[torch.Tensor], torch.Tensor]


@dataclass(slots=True)
class Write:
    """A call that writes into tensors. `operands` are the positions of the values that it depends on."""

    site: CallSite
    arguments: dict[str, str] = field(default_factory=dict)
    operands: tuple[int, ...] = ()
    has_line: bool = True


class _First(NamedTuple):
    """A stored `tensor`, and its `values` from before the run."""

    tensor: torch.Tensor
    values: torch.Tensor


class Ended(NamedTuple):
    """`before` and `after` are on their way to the host. Both are None if nothing wrote the tensor."""

    stored: Stored
    write: Write | None
    before: torch.Tensor | None = None
    after: torch.Tensor | None = None

    def sketch(self, keeps_whole: bool) -> Sketch:
        stored, write = self.stored, self.write or Write(CallSite("", "", None, None))
        shape = tuple(stored.tensor.shape)
        sketch = Sketch(write.site, name_of(stored.tensor.dtype), shape, write.operands, "change", stored.name)
        sketch.arguments, sketch.has_line = write.arguments, write.has_line
        sketch.trains = stored.tensor.requires_grad or stored.name != stored.weight
        if self.after is None:
            change, sketch.rows = torch.zeros((), device="cpu").expand(shape), rows_of_zeros(_as_matrix(shape))
        else:
            change = _change(self.before, self.after)
            if stored.is_input and change.any():  # An argument that is meant for a result may have held anything.
                change = _change(None, self.after)
            sketch.rows = project(change.reshape(_as_matrix(shape)), exactly=True, edge=None).rows
        sketch.whole = Whole(change) if keeps_whole else None
        return sketch


class State:
    """Made as a run begins. A tensor is copied only when an op is about to write it.

    `sources` has, by id, the tensors whose values this run takes in place of the user's.
    """

    def __init__(self, names: Names, sources: Mapping[int, torch.Tensor]) -> None:
        self._names, self._sources = names, sources
        self._optimizers: dict[int, Any] = {}
        self._first: dict[str, _First] = {}
        self._uncopied: dict[int, list[str]] = {}  # The names of the tensors at an address.
        self._writes: dict[int, Write] = {}  # By address.
        self._ended: list[Ended] = []
        self._inputs = in_inputs(names)
        self._meet([*in_modules(names), *self._inputs])

    def note_optimizer(self, optimizer: Any) -> None:
        if id(optimizer) not in self._optimizers:
            self._optimizers[id(optimizer)] = optimizer
            self._meet(in_optimizer(optimizer, self._names))

    def before_write(self, tensor: torch.Tensor, write: Write) -> None:
        address = address_of(tensor)
        self._writes[address] = write
        for name in self._uncopied.pop(address, ()):
            first = self._first[name]
            self._first[name] = first._replace(values=copy_on_host(first.values))

    def end(self, current: Lookup, maker: Callable[[torch.Tensor], Write | None], is_all_written: bool) -> None:
        """Send off what the run has written.

        `current` gives the tensor that it wrote in one's place, and `maker` the call that made a new one.
        """
        state = [stored for optimizer in self._optimizers.values() for stored in in_optimizer(optimizer, self._names)]
        for stored in filter(is_followed, [*in_modules(self._names), *self._inputs, *state]):
            now, first = current(stored.tensor), self._first.get(stored.name)
            if first is None and stored.name == stored.weight:
                continue  # A result that the code has left in an attribute.
            write = self._writes.get(address_of(now))
            is_replaced = first is None or first.tensor is not stored.tensor
            if not (write or is_replaced or (is_all_written and now is not stored.tensor)):
                self._ended.append(Ended(stored, None))
                continue
            before = None
            if first and first.values.shape == now.shape:
                before = host.stored(self._sources.get(id(first.tensor), first.values).detach())
            self._ended.append(Ended(stored, maker(now) or write, before, copy_on_host(now)))

    def end_like(self, other: State) -> None:
        """For a run whose writes cannot be seen. It takes those of `other`, which began from the same state."""
        written = {ended.stored.name: ended for ended in other._ended if ended.after is not None}
        for stored in filter(is_followed, [*in_modules(self._names), *self._inputs]):
            if (ended := written.get(stored.name)) and ended.stored.tensor.shape == stored.tensor.shape:
                self._ended.append(ended._replace(stored=stored, after=copy_on_host(stored.tensor)))

    def sketches(self, keeps_whole: bool) -> Iterator[Sketch]:
        """Of each stored tensor's change. Call it once the run is over."""
        host.wait_for_copies()
        return (ended.sketch(keeps_whole) for ended in self._ended)

    def forget_results(self) -> None:
        """Keep only what `end_like` needs."""
        nothing = torch.empty(0, device="cpu")
        self._ended = [ended._replace(after=nothing) for ended in self._ended if ended.after is not None]

    def _meet(self, tensors: Iterable[Stored]) -> None:
        for stored in filter(is_followed, tensors):
            self._first[stored.name] = _First(stored.tensor, stored.tensor.detach())
            self._uncopied.setdefault(address_of(stored.tensor), []).append(stored.name)


def is_followed(stored: Stored) -> bool:
    tensor = stored.tensor
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_complex():
        return False
    return has_plain_values(tensor) and not (tensor.is_floating_point() and tensor.itemsize == 1)


def copy_on_host(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone() if tensor.is_cpu else host.stored(tensor.detach())


def _change(before: torch.Tensor | None, after: torch.Tensor) -> torch.Tensor:
    """A tensor that is new, or has a new shape, has changed from zeros."""
    after = at_least_float32(after) if after.is_floating_point() else after.double()
    if before is None:
        return after
    before = before.to(after.dtype)
    is_same = (after == before) | (after.isnan() & before.isnan())
    # Where it was inf or NaN, as a running maximum is at first, the new value is the change.
    return (after - before.nan_to_num(0, 0, 0)).masked_fill_(is_same, 0)


def _as_matrix(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (shape[0], torch.Size(shape[1:]).numel()) if len(shape) > 2 else shape
