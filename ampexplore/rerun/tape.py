"""Keeps every call of a mixed-precision run, with its operands and results, so that it can be repeated."""

from __future__ import annotations

from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from ..model.accuracy import CallSite
from ..model.recording import Recording
from ..recorder.eager.calls import call_name
from ..runtime.emulation.math_modes import math_mode
from ..runtime.internals.compat import NARROW_DTYPES
from ..runtime.internals.dispatcher import unobserved
from ..runtime.internals.ops import Args, Kwargs, Op, tensors_among, tensors_at
from ..runtime.internals.storage import storage_id, storage_of
from ..runtime.memory.room import Room
from ..runtime.memory.shelf import Shelf, can_be_shelved
from ..runtime.program.undo import Undo
from .custom_functions import FunctionApply
from .plan import Format
from .rng import Source, generator_of, is_random, state_of
from .sites import Locator
from .upcast import map_arguments
from .watcher import KernelWatcher, results_of

_PLAIN_ARGUMENTS = (bool, int, float, str, type(None), torch.dtype, torch.device, torch.Size)


class Held:
    """A tensor as it was at one moment, and where it lay in memory. It is copied only if it must be.

    - `tensor`: its values, which may have gone to the host. `device` is where it was.
    - `nbytes`: the size of its memory, or None if it has none of its own.
    - `affected`: half precision had a part in it.
    """

    __slots__ = ("_identity", "_storage", "address", "affected", "device", "is_conj", "layout", "nbytes", "tensor")

    def __init__(self, tensor: torch.Tensor, affected: bool = False) -> None:
        self.tensor, self.affected, self.device = tensor.detach(), affected, tensor.device
        self._storage = storage_of(tensor)
        self.nbytes = None if self._storage is None else self._storage.nbytes()
        self._identity = None if self._storage is None else StorageWeakRef(self._storage)  # Keeps the address its own.
        self.address, self.layout, self.is_conj = _address(tensor), _layout(tensor), tensor.is_conj()

    @property
    def is_intact(self) -> bool:
        """Sharded training frees a weight's memory behind its back."""
        return self._storage is None or self._storage.nbytes() >= (self.nbytes or 0)

    def keep_copy(self, copy: torch.Tensor) -> None:
        self.tensor, self._storage = copy, None


@dataclass(slots=True)
class TapedCall:
    """One call that ran an operator. `args` and `kwargs` have a `Held` for each tensor.

    - `results`: by their position among all that it gave; views of its operands are left out.
    - `written`: the addresses of the operands' memory that it wrote.
    - `in_half`: one of its operators read or gave half precision, or rounded as much in TF32.
    - `generator`: the one that it drew from, and its state before.
    - `is_kernel`: its work is out of sight, so it may overwrite any operand, and must run on their device.
    """

    func: Any
    args: Args
    kwargs: Kwargs
    site: CallSite = field(init=False)
    operands: list[Held] | None = None
    results: dict[int, Held] = field(default_factory=dict)
    written: set[int | None] = field(default_factory=set)
    in_half: bool = False
    is_repeatable: bool = True
    is_kernel: bool = False
    generator: tuple[Source, torch.Tensor] | None = None

    def in_own_form(self, args: Args, results: list[torch.Tensor]) -> list[torch.Tensor]:
        """The results of this call, or of its twin. Of an assignment, only the assigned part is kept."""
        return [_assigned_part(args)] if self.func is _assign else results


class CallTape(KernelWatcher):
    """`outputs` are the run's, by name. For a number that `item()` gave, it has the tensor.

    `dtype_from` leads from each site that ran in half precision to the one that must run in float32 to change that:
    itself, or, if it writes into a half-precision tensor, the tensor's maker.
    """

    def __init__(self, locator: Locator) -> None:
        super().__init__(locator)
        self.entries: dict[tuple[CallSite, int], TapedCall] = {}
        self.outputs: dict[str, Held] = {}
        self.dtype_from: dict[CallSite, CallSite] = {}
        self._makers: dict[int | None, CallSite] = {}
        self._held: dict[int | None, dict[Any, Held]] = defaultdict(dict)
        self._affected: set[int | None] = set()
        self._overwritten: set[int | None] = set()
        self._scalars: dict[float, Held] = {}
        self._exposed: dict[int, StorageWeakRef] = {}  # Memory that a kernel may write unseen, even in backward.
        self._depth_in_kernels = 0
        self._shelf = Shelf()
        self._entry: TapedCall | None = None

    def prepare(self, recording: Recording, room: Room, undo: Undo) -> None:
        super().prepare(recording, room, undo)
        self._room, self._is_new = room, undo.is_new

    def hook(self, stack: ExitStack) -> None:
        super().hook(stack)
        stack.callback(self._before_undo)

    def call(self, run: Format, func: Any, args: Args, kwargs: Kwargs) -> Any:
        if func is torch.Tensor.data_ptr:
            self._expose(args)
        if not self.follows(func):
            return run(func, args, kwargs)
        entry = self._entry = TapedCall(func, args, kwargs)
        if self.kernels and call_name(func) in self.kernels:
            self._begin_kernel(entry)
        try:
            result = run(func, args, kwargs)
        finally:
            self._entry = None
        if isinstance(result, float) and entry.operands:
            self._scalars[result] = entry.operands[0]
        elif results := results_of(func, args, kwargs, result):
            entry.site, count = self.step(func)
            if entry.operands is not None:
                with unobserved():
                    self._finish(entry, entry.in_own_form(args, results))
                if entry.results:
                    self.entries[entry.site, count] = entry
        return result

    def function(self, run: Format, func: FunctionApply, args: Args, kwargs: Kwargs) -> Any:
        if func.__name__ not in self.kernels:
            return super().function(run, func, args, kwargs)
        self._expose(args, kwargs.values())
        self._depth_in_kernels += 1
        try:
            result = super().function(run, func, args, kwargs)
        finally:
            self._depth_in_kernels -= 1
        self._expose([result])
        return result

    def note_outputs(self, outputs: dict[str, torch.Tensor]) -> None:
        with unobserved():
            for name, tensor in outputs.items():
                is_number = tensor.dtype is torch.float64 and tensor.is_cpu and tensor.numel() == 1
                self.outputs[name] = (is_number and self._scalars.get(tensor.item())) or self._hold(tensor)

    def before_op(self, op: Op, args: Args, kwargs: Kwargs, tensors: list[torch.Tensor]) -> None:
        if (entry := self._entry) is not None:
            if entry.operands is None:
                self._begin(entry)
            entry.in_half = entry.in_half or any(tensor.dtype in NARROW_DTYPES for tensor in tensors)
            entry.in_half = entry.in_half or math_mode(op, args) == "tf32"
            entry.is_repeatable &= "c10d" not in op.name
            if entry.generator is None and is_random(op.overload):
                source = generator_of(args, kwargs)
                entry.generator = source, state_of(source)
        if op.writes or op.quiet_writes:
            for tensor in tensors_at(op.writes + op.quiet_writes, args, kwargs):
                address = _address(tensor)
                if entry is not None:
                    entry.written.add(address)
                self._overwritten.add(address)
                self._copy_out(address)

    def _copy_out(self, address: int | None) -> None:
        """The memory is about to be written."""
        for held in self._held.pop(address, {}).values():
            if held.is_intact and _address(held.tensor) == address:
                self._copy(held)
        self._shelf.forget(address)

    def _copy(self, held: Held, shares: bool = True) -> None:
        if self._room.stores_on_host and can_be_shelved(held.tensor):
            held.keep_copy(self._shelf.put(held.tensor, shares).on_host())
        else:
            held.keep_copy(held.tensor.clone())

    def _expose(self, *groups: Any) -> None:
        """A kernel gets these tensors. Weights are spared the copy, since only an optimizer writes them."""
        with unobserved():
            for tensor in tensors_among(*groups):
                storage = storage_of(tensor)
                if storage is not None and not isinstance(tensor, nn.Parameter):
                    self._copy_out(storage_id(storage))
                    self._exposed[storage_id(storage)] = StorageWeakRef(storage)

    def _begin_kernel(self, entry: TapedCall) -> None:
        """A kernel may run no operator at all. One that is given an object may have effects that no undo sees."""
        given: list[Any] = []
        map_arguments(given.append, entry.args, entry.kwargs)
        self._expose(given)
        with unobserved():
            self._begin(entry)
            entry.in_half = any(held.tensor.dtype in NARROW_DTYPES for held in entry.operands or ())
        entry.is_kernel = True
        entry.is_repeatable &= all(isinstance(item, (torch.Tensor, *_PLAIN_ARGUMENTS)) for item in given)

    def _before_undo(self) -> None:
        """Inputs and buffers are about to get their old values back."""
        with unobserved():
            for address in self._overwritten - self._makers.keys():
                self._copy_out(address)
        self._held.clear()
        del self._is_new

    def _begin(self, entry: TapedCall) -> None:
        if entry.func is torch.Tensor.__setitem__ and _assigns_to_view(entry.args):
            # Or else a loop that fills a buffer would have all of it copied at each step.
            entry.func, entry.args = _assign, (_assigned_part(entry.args), entry.args[2])
        operands: list[Held] = []

        def hold(item: Any) -> Any:
            if isinstance(item, torch.Tensor):
                operands.append(item := self._hold(item))
            return item

        entry.args, entry.kwargs = map_arguments(hold, entry.args, entry.kwargs)
        entry.operands = operands
        entry.is_repeatable = all(held.nbytes is not None or held.tensor.is_sparse for held in operands)

    def _finish(self, entry: TapedCall, results: list[torch.Tensor]) -> None:
        operands = entry.operands or []
        given = {held.address for held in operands}
        if entry.is_kernel:  # It gives back an operand only after writing it.
            entry.written.update(map(_address, results))
        entry.written &= given
        entry.in_half = entry.in_half or any(tensor.dtype in NARROW_DTYPES for tensor in results)
        is_affected = entry.in_half or any(held.affected for held in operands)
        for position, tensor in enumerate(results):
            address = _address(tensor)
            if address is None or address not in given or address in entry.written:
                if is_affected and address is not None:
                    self._affected.add(address)
                entry.results[position] = self._hold(tensor)
                if self._room.stores_on_host and "empty" in entry.site.call:  # An extension may fill it unseen.
                    self._copy_out(address)
                if address not in given:
                    self._makers[address] = entry.site
                if entry.in_half and tensor.is_floating_point():
                    maker = self._makers.get(address) if tensor.dtype in NARROW_DTYPES else entry.site
                    self.dtype_from.setdefault(entry.site, maker or entry.site)

    def _hold(self, tensor: torch.Tensor) -> Held:
        if (address := _address(tensor)) is None:
            return Held(tensor)
        if address in self._exposed or (self._depth_in_kernels and not isinstance(tensor, nn.Parameter)):
            self._copy(held := Held(tensor, address in self._affected), shares=False)
            return held
        known, key = self._held[address], (tensor.dtype, tensor.is_conj(), _layout(tensor))
        if key not in known:
            known[key] = Held(tensor, address in self._affected)
            if self._leaves_device(tensor):
                self._copy(known[key])
        return known[key]

    def _leaves_device(self, tensor: torch.Tensor) -> bool:
        if not (self._room.stores_on_host and can_be_shelved(tensor)):
            return False
        return self._room.computes_on_host or self._is_new(tensor)


def _address(tensor: torch.Tensor) -> int | None:
    storage = storage_of(tensor)
    return None if storage is None else storage_id(storage)


def _layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Size, strides and offset, counted in real numbers."""
    if tensor.layout is not torch.strided or tensor.is_nested:
        return ()
    if tensor.is_complex():
        return (*tensor.shape, 2), (*(2 * step for step in tensor.stride()), 1), 2 * tensor.storage_offset()
    return tuple(tensor.shape), tensor.stride(), tensor.storage_offset()


def _assigns_to_view(args: Args) -> bool:
    index = args[1] if isinstance(args[1], tuple) else (args[1],)
    return all(part is None or part is ... or type(part) in (int, slice) for part in index)


def _assigned_part(args: Args) -> torch.Tensor:
    return args[0].detach()[args[1]]


def _assign(part: torch.Tensor, value: Any) -> torch.Tensor:
    part[...] = value
    return part
