"""Puts tensors, gradients, modules, optimizers, scalers and generators back as they were."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes

from ..internals import ranks
from ..internals.compat import C
from ..internals.dispatcher import unobserved
from ..internals.hook_points import refill
from ..internals.ops import Args, Kwargs, Op, tensors_among, tensors_at
from ..internals.storage import address_of, storage_of
from .names import named_own_tensors

# Compiling a module leaves these on it: the first is torch's, the second Lightning's.
_COMPILE_MARKS = ("_is_torch_compile", "_compile_kwargs")


class Undo:
    """A journal of the first state of everything that one run touches.

    A tensor's memory is copied only when an op is about to write it. To know which tensors are the
    run's own, it follows every op, unless a recorder does and answers through `is_fresh`.
    """

    def __init__(self) -> None:
        self.is_fresh: Callable[[torch.Tensor], bool] | None = None
        self.follows_ops = True
        self._restorers: list[Callable[[], object]] = []
        self._kept: dict[int, Any] = {}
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

    def keep(self, thing: Any) -> None:
        """Remember a tensor's gradient and identity, or the state of an object that holds tensors."""
        if id(thing) not in self._kept:
            with unobserved():
                self._keep(thing)

    def _keep(self, thing: Any) -> None:
        if id(thing) in self._kept or nn.parameter.is_lazy(thing):
            return
        if isinstance(thing, torch.Tensor) and not isinstance(thing, nn.Parameter) and self._is_new(thing):
            return
        self._kept[id(thing)] = thing
        if isinstance(thing, nn.Module):
            restorer, tensors = _module_restorer(thing)
            self._restorers.append(restorer)
            for part in (*tensors, *thing.children()):
                self._keep(part)
        elif isinstance(thing, torch.Tensor):
            self._restorers.append(_tensor_restorer(thing))
        elif isinstance(thing, torch.Generator):
            state = thing.get_state()
            self._restorers.append(lambda: thing.set_state(state))
        elif isinstance(thing, torch.optim.Optimizer):
            self._keep_optimizer(thing)
        else:
            self._restorers.append(_attribute_restorer(thing))

    def keep_exposed(self, tensor: torch.Tensor) -> None:
        """Copy a tensor now, since NumPy or a kernel may write it with no op to warn us."""
        if not self._is_new(tensor):
            self._exposed.append(tensor)
            self._keep_contents(tensor)

    def will_restore(self, tensor: torch.Tensor) -> bool:
        return address_of(tensor) in self._copies

    def rehearsal(self) -> Callable[[Undo], None]:
        """Prepares a later run, which cannot be watched as closely, for what this one touched."""
        kept = [weakref.ref(thing) for thing in self._kept.values() if not isinstance(thing, torch.Generator)]
        exposed = [weakref.ref(t._base if t._base is not None else t) for t in self._exposed]

        def prepare(undo: Undo) -> None:
            for refs, keep in ((kept, undo.keep), (exposed, undo.keep_exposed)):
                for ref in refs:
                    if (thing := ref()) is not None:
                        keep(thing)

        return prepare

    def restore(self) -> None:
        with C.DisableTorchFunction(), _disable_current_modes(), torch.no_grad(), ExitStack() as stack:
            for restorer in self._restorers:
                stack.callback(restorer)
            for storage, before in self._copies.values():
                stack.callback(_copy_back, storage, before)
        self._restorers.clear()
        self._kept.clear()
        self._copies.clear()
        self._exposed.clear()
        self.is_fresh = None

    def _is_new(self, tensor: torch.Tensor) -> bool:
        if C._functorch.is_functorch_wrapped_tensor(tensor):  # Ops write what it wraps.
            return True
        return bool(self.is_fresh and self.is_fresh(tensor)) or address_of(tensor) in self._made

    def _keep_contents(self, tensor: torch.Tensor) -> None:
        address = address_of(tensor)
        if address in self._copies or self._is_new(tensor):
            return
        self.keep(tensor)
        with unobserved():
            if tensor._base is not None:
                self.keep(tensor._base)
            if (storage := storage_of(tensor)) is not None:
                self._copies[address] = storage, storage.clone()
            else:
                self._copies[address] = tensor, tensor.detach().clone()

    def _keep_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        state = [(param, entry, dict(entry)) for param, entry in optimizer.state.items()]
        groups = [(group, dict(group)) for group in optimizer.param_groups]
        for group in optimizer.param_groups:
            for param in group["params"]:
                self.keep(param)

        def restore() -> None:
            optimizer.state.clear()
            for param, entry, before in state:
                optimizer.state[param] = refill(entry, before)
            for group, before in groups:
                refill(group, before)

        self._restorers += [_attribute_restorer(optimizer), restore]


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


def _copy_back(memory: Any, before: Any) -> None:
    if isinstance(memory, torch.UntypedStorage) and memory.nbytes() != before.nbytes():
        memory.resize_(before.nbytes())
    # Any tensor may be written in inference mode. After a device-side assert, the device's memory is gone for good.
    with torch.inference_mode(), suppress(torch.AcceleratorError):
        memory.copy_(before)


def _tensor_restorer(tensor: torch.Tensor) -> Callable[[], None]:
    data, was_leaf, required_grad = tensor.detach(), tensor.is_leaf, tensor.requires_grad
    holds_grad = was_leaf or tensor.retains_grad
    grad = tensor.grad if holds_grad else None
    attributes = set(vars(tensor))
    version = None if tensor.is_inference() else tensor._version

    def restore() -> None:
        for mark in [name for name in vars(tensor) if name.startswith("_dynamo") and name not in attributes]:
            delattr(tensor, mark)
        if was_leaf and not tensor.is_leaf and tensor._base is None:
            tensor.detach_()
        if storage_of(tensor) is not None and _placement(tensor) != _placement(data):
            tensor.data = data
        if tensor.is_leaf and tensor.requires_grad != required_grad:
            tensor.requires_grad_(required_grad)
        if holds_grad and (tensor.is_leaf or tensor.retains_grad) and tensor.grad is not grad:
            tensor.grad = grad
        if version is not None and tensor._version != version:
            C._autograd._unsafe_set_version_counter([tensor], [version])

    return restore


def _placement(tensor: torch.Tensor) -> tuple[Any, ...]:
    return address_of(tensor), tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()


def _module_restorer(module: nn.Module) -> tuple[Callable[[], None], list[torch.Tensor]]:
    """Also gives the module's own tensors."""
    tables: list[dict[str, Any]] = [vars(module), module._parameters, module._buffers]
    held = named_own_tensors(module)
    tensors = [tensor for _, tensor in held]
    if not all(isinstance(table, dict) for table in tables):  # TorchScript keeps its own.
        return lambda: None, tensors
    before = [dict(table) for table in tables]
    is_lazy = any(map(nn.parameter.is_lazy, tensors))

    def restore() -> None:
        for mark in _COMPILE_MARKS:
            vars(module).pop(mark, None)
            if mark in before[0]:
                vars(module)[mark] = before[0][mark]
        # A cached tensor often has plain attributes that describe it, so they go back together.
        if not is_lazy and {k: id(t) for k, t in named_own_tensors(module)} != {k: id(t) for k, t in held}:
            for table, old in zip(tables, before, strict=True):
                refill(table, old)

    return restore, tensors


def _attribute_restorer(thing: Any) -> Callable[[], object]:
    """For scalers, schedulers and optimizers."""
    before = dict(vars(thing))
    if "_per_optimizer_states" in before:
        states = before["_per_optimizer_states"] = copy.copy(before["_per_optimizer_states"])
        states.update({key: dict(state) for key, state in states.items()})
    return lambda: refill(vars(thing), before)
