"""Puts tensors, gradients, arguments, modules, optimizers, scalers and generators back as they were."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import nn

from ..internals import ranks
from ..internals.compiler import MARKS_ON_MODULES, TENSOR_MARK_PREFIX
from ..internals.dispatcher import unobserved
from ..internals.hook_points import refill
from ..internals.modes import dispatch_modes_off, torch_function_off
from ..internals.modules import own_buffers, own_parameters
from ..internals.ops import Args, Kwargs, Op, tensors_among, tensors_at
from ..internals.storage import address_of, storage_of
from ..internals.tensors import base_of, base_or_self, set_version, version_if_counted, version_of
from ..internals.transforms import is_wrapped
from ..memory import host
from ..memory.parking import bytes_of
from ..memory.shelf import can_be_shelved
from . import objects
from .generators import generator_types, rewinder
from .names import named_own_tensors


class Undo:
    """A journal of the first state of everything that one run touches.

    A tensor's memory is copied only when an op is about to write it. To know which tensors are the
    run's own, it follows every op, unless a recorder does and answers through `is_fresh`.
    `copies_on_host`: the device has no room for the copies.
    """

    def __init__(self, copies_on_host: bool = False) -> None:
        self._copies_on_host = copies_on_host
        self.is_fresh: Callable[[torch.Tensor], bool] | None = None
        self.follows_ops = True
        self._restorers: list[Callable[[], object]] = []
        self._kept: dict[int, Any] = {}
        self._walked: dict[int, Any] = {}
        self._rewinders: list[tuple[Any, Callable[[], object]]] = []
        self._made: set[int] = set()  # Storages allocated during the run, by address.
        self._copies: dict[int, tuple[Any, Any]] = {}  # Storages, or tensors that have none.
        self._exposed: list[torch.Tensor] = []

    def before_op(self, op: Op, args: Args, kwargs: Kwargs) -> None:
        if op.collective:
            ranks.refuse_collective(op)
        if op.writes or op.quiet_writes:
            for tensor in tensors_at(op.writes + op.quiet_writes, args, kwargs):
                self._keep_contents(tensor)
        if op.random:
            for arg in (*args, *kwargs.values()):
                if isinstance(arg, torch.Generator):
                    self.keep(arg)

    def after_op(self, op: Op, operands: list[torch.Tensor], result: Any) -> None:
        if op.kind != "view" and not op.writes and not op.foreign:
            shared = {address_of(tensor) for tensor in operands}
            self._made.update({address_of(tensor) for tensor in tensors_among([result])} - shared)

    def note_new(self, tensor: torch.Tensor) -> None:
        """A tensor that was made for this run where no mode saw it."""
        self._made.add(address_of(tensor))

    def keep_at_start(self, given: Iterable[Any], code: Iterable[Any]) -> None:
        """Remember all that lies in what is `given`, and the generators and torch objects that `code` refers to."""
        with unobserved():
            self._keep_all_in([*given, *objects.referred_to(code)])
        kinds = generator_types()
        self._rewinders = [(thing, rewinder(thing)) for thing in self._kept.values() if isinstance(thing, kinds)]

    def keep(self, thing: Any) -> None:
        """Remember a tensor's gradient and identity, or the state of an object that the run has just met."""
        if id(thing) not in self._kept:
            with unobserved():
                self._keep(thing, is_midway=True)

    def has_kept(self, thing: Any) -> bool:
        """Whether this is a container or a plain object whose contents will be put back."""
        return id(thing) in self._walked and id(thing) not in self._kept

    def knows(self, module: nn.Module) -> bool:
        return id(module) in self._kept

    def _keep(self, thing: Any, is_midway: bool = False) -> None:
        if id(thing) in self._kept or nn.parameter.is_lazy(thing):
            return
        if isinstance(thing, torch.Tensor) and not isinstance(thing, nn.Parameter) and self.is_new(thing):
            return
        self._kept[id(thing)] = thing
        if isinstance(thing, torch.Tensor):
            self._restorers.append(_tensor_restorer(thing))
        elif isinstance(thing, generator_types()):
            self._restorers.append(rewinder(thing))
        elif isinstance(thing, nn.Module) and (is_midway or not _may_go_back_whole(thing)):
            # Its caller may have set a flag or a hook for this call only, which must not be put back.
            restorer, tensors = _module_restorer(thing)
            self._restorers.append(restorer)
            for part in (*tensors, *thing.children()):
                self._keep(part, is_midway)
            if isinstance(thing, torch.jit.ScriptModule):  # A call that is repeated by itself writes them unseen.
                for buffer in thing.buffers(recurse=False):
                    self._keep_contents(buffer)
        else:
            self._keep_all_in([vars(thing)])

    def _keep_all_in(self, roots: list[Any]) -> None:
        own_kinds = (torch.Tensor, *objects.STATEFUL, *generator_types())
        for thing in objects.owned_by(roots, self._walked):
            if issubclass(type(thing), own_kinds):
                self._keep(thing)
            else:
                self._restorers += objects.restorers_of(thing)

    def keep_exposed(self, tensor: torch.Tensor) -> None:
        """Copy a tensor now, since NumPy or a kernel may write it with no op to warn us."""
        if not self.is_new(tensor):
            self._exposed.append(tensor)
            self._keep_contents(tensor)

    def will_restore(self, tensor: torch.Tensor) -> bool:
        return address_of(tensor) in self._copies

    def rehearsal(self) -> Callable[[Undo], None]:
        """Prepares a later run, which cannot be watched as closely, for what this one touched."""
        kinds, rewinders = generator_types(), self._rewinders
        kept = [weakref.ref(thing) for thing in self._kept.values() if not isinstance(thing, kinds)]
        exposed = [weakref.ref(base_or_self(t)) for t in self._exposed]

        def prepare(undo: Undo) -> None:
            with unobserved():
                undo._keep_all_in([thing for ref in kept if (thing := ref()) is not None])
                for generator, rewind in rewinders:  # The user may have drawn from it since.
                    undo._keep(generator)
                    rewind()
            for ref in exposed:
                if (tensor := ref()) is not None:
                    undo.keep_exposed(tensor)

        return prepare

    def restore(self) -> None:
        with torch_function_off(), dispatch_modes_off(), torch.no_grad():
            _run_all([*self._restorers, *(partial(_copy_back, *pair) for pair in self._copies.values())])
        for table in (self._restorers, self._kept, self._walked, self._copies, self._exposed):
            table.clear()
        self.is_fresh = None

    def is_new(self, tensor: torch.Tensor) -> bool:
        """Whether the run itself has made this tensor."""
        if is_wrapped(tensor):  # Ops write what it wraps.
            return True
        return bool(self.is_fresh and self.is_fresh(tensor)) or address_of(tensor) in self._made

    def _keep_contents(self, tensor: torch.Tensor) -> None:
        address = address_of(tensor)
        if address in self._copies or self.is_new(tensor):
            return
        self.keep(tensor)
        with unobserved():
            if (base := base_of(tensor)) is not None:
                self.keep(base)
            storage = storage_of(tensor)
            if storage is not None and self._copies_on_host and can_be_shelved(tensor):
                self._copies[address] = storage, host.stored(bytes_of(storage))
            elif storage is not None:
                self._copies[address] = storage, storage.clone()
            else:
                self._copies[address] = tensor, tensor.detach().clone()


class NoUndo(Undo):
    """For a run whose effects stand."""

    def before_op(self, op: Op, args: Args, kwargs: Kwargs) -> None:
        pass

    def after_op(self, op: Op, operands: list[torch.Tensor], result: Any) -> None:
        pass

    def keep(self, thing: Any) -> None:
        pass

    def keep_exposed(self, tensor: torch.Tensor) -> None:
        pass


def _run_all(restorers: list[Callable[[], object]]) -> None:
    """From the last to the first. One that is interrupted is run again, and what was raised waits for the end."""
    raised: BaseException | None = None
    interrupted = None
    while restorers:
        try:
            while restorers:
                restorers[-1]()
                restorers.pop()
        except BaseException as error:
            raised = raised or error
            if restorers and (isinstance(error, Exception) or interrupted is restorers[-1]):
                restorers.pop()
            else:
                interrupted = restorers[-1] if restorers else None
    if raised:
        raise raised


def _may_go_back_whole(module: nn.Module) -> bool:
    """A lazy module keeps the weights that it makes. The others have state outside their attributes."""
    weights = (*own_parameters(module).values(), *own_buffers(module).values())
    is_lazy = any(weight is not None and nn.parameter.is_lazy(weight) for weight in weights)
    is_parallel = type(module).__module__.startswith(("torch.distributed", "torch.nn.parallel"))
    return not (is_lazy or is_parallel or isinstance(module, torch.jit.ScriptModule))


def _copy_back(memory: Any, before: Any) -> None:
    is_storage, is_on_host = isinstance(memory, torch.UntypedStorage), memory.device != before.device
    if is_storage and memory.nbytes() != (nbytes := before.nbytes if is_on_host else before.nbytes()):
        memory.resize_(nbytes)
    # Any tensor may be written in inference mode. After a device-side assert, the device's memory is gone for good.
    with torch.inference_mode(), suppress(torch.AcceleratorError):
        if is_storage and is_on_host:
            host.wait_for_copies()
            bytes_of(memory).copy_(before, non_blocking=memory.device.type == "cuda")
        else:
            memory.copy_(before)


def _tensor_restorer(tensor: torch.Tensor) -> Callable[[], None]:
    data, was_leaf, required_grad = tensor.detach(), tensor.is_leaf, tensor.requires_grad
    holds_grad = was_leaf or tensor.retains_grad
    grad = tensor.grad if holds_grad else None
    attributes = set(vars(tensor))
    version = version_if_counted(tensor)

    def restore() -> None:
        for mark in [name for name in vars(tensor) if name.startswith(TENSOR_MARK_PREFIX) and name not in attributes]:
            delattr(tensor, mark)
        if was_leaf and not tensor.is_leaf and base_of(tensor) is None:
            tensor.detach_()
        if storage_of(tensor) is not None and _placement(tensor) != _placement(data):
            tensor.data = data
        if tensor.is_leaf and tensor.requires_grad != required_grad:
            tensor.requires_grad_(required_grad)
        if holds_grad and (tensor.is_leaf or tensor.retains_grad) and tensor.grad is not grad:
            tensor.grad = grad
        if version is not None and version_of(tensor) != version:
            set_version(tensor, version)

    return restore


def _placement(tensor: torch.Tensor) -> tuple[Any, ...]:
    return address_of(tensor), tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()


def _module_restorer(module: nn.Module) -> tuple[Callable[[], None], list[torch.Tensor]]:
    """Puts a module's attributes back only if its tensors have been replaced. Also gives those tensors."""
    tables: list[dict[str, Any]] = [vars(module), own_parameters(module), own_buffers(module)]
    held = named_own_tensors(module)
    tensors = [tensor for _, tensor in held]
    if not all(isinstance(table, dict) for table in tables):  # TorchScript keeps its own.
        return partial(_set_in_script, module, held), tensors
    before = [dict(table) for table in tables]
    is_lazy = any(map(nn.parameter.is_lazy, tensors))

    def restore() -> None:
        for mark in MARKS_ON_MODULES:
            vars(module).pop(mark, None)
            if mark in before[0]:
                vars(module)[mark] = before[0][mark]
        # A cached tensor often has plain attributes that describe it, so they go back together.
        if not is_lazy and {k: id(t) for k, t in named_own_tensors(module)} != {k: id(t) for k, t in held}:
            for table, old in zip(tables, before, strict=True):
                refill(table, old)

    return restore, tensors


def _set_in_script(module: nn.Module, held: list[tuple[str, torch.Tensor]]) -> None:
    for name, tensor in held:
        if getattr(module, name) is not tensor:
            setattr(module, name, tensor)
