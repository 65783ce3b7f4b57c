"""What a taped step started from: its modules, the tensors that it writes, and its optimizers and scalers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from ..analysis.words import size
from ..runtime.internals import ranks
from ..runtime.internals.dispatcher import unobserved
from ..runtime.internals.hook_points import refill
from ..runtime.internals.storage import address_of, is_dense
from ..runtime.internals.structures import map_tensors
from ..runtime.memory import host
from ..runtime.program.generators import generator_types, rewinder
from ..runtime.program.interrupts import CleanUp
from ..runtime.program.program import Leftovers
from ..runtime.program.snapshot import BufferCopies, StepSnapshot, give_contents
from .unsharded import Unsharded

_LARGEST_BATCH = 2**26  # Bytes. A larger tensor is a whole dataset, which stays as it is.


class WillNotFit(RuntimeError):
    """The host has no room for a copy."""


def check_room(tensors: Iterable[torch.Tensor]) -> None:
    needed, free = sum(tensor.numel() * tensor.itemsize for tensor in tensors), host.free_share()
    if needed > free:
        raise WillNotFit(
            f"a copy of the weights and their state takes {size(needed)} of memory, "
            f"and this process's share of the host is {size(free)}"
        )


class Rewind:
    """Unless it `lasts`, it is used before the step has changed any weight, and copies only the buffers.

    `buffers` may be shared with the steps before, so that large buffers are not copied each time.
    """

    def __init__(self, device: str, lasts: bool, buffers: dict[int, BufferCopies] | None = None) -> None:
        self._device, self._lasts, self._buffers = device, lasts, {} if buffers is None else buffers
        self.roots: list[nn.Module] = []
        self.unsharded: Unsharded | None = None
        self._parts: dict[int, nn.Module] = {}
        self._snapshots: list[StepSnapshot] = []
        self._met: dict[int, torch.Tensor] = {}
        self._by_address: dict[int, torch.Tensor] = {}
        self._gradients: list[tuple[torch.Tensor, torch.Tensor | None]] = []
        self._contents: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._objects: dict[int, tuple[Any, dict[str, Any]]] = {}
        self._optimizers: dict[int, tuple[Any, dict[Any, Any], dict[int, torch.device]]] = {}
        self._generators: dict[int, tuple[Any, Any]] = {}

    def knows(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._met

    def weights(self) -> list[torch.Tensor]:
        return [tensor for tensor in self._met.values() if isinstance(tensor, nn.Parameter)]

    def objects(self) -> list[Any]:
        return [thing for thing, _ in self._objects.values()]

    def is_sharded(self) -> bool:
        return ranks.has_peers() and ranks.is_sharded(self.roots, ())

    def meet(self, tensor: torch.Tensor) -> None:
        """A tensor from outside the step. A loader may fill a batch anew, so one that must last is copied."""
        if id(tensor) in self._met or nn.parameter.is_lazy(tensor):
            return
        self._met[id(tensor)] = tensor
        if self._lasts and is_dense(tensor):
            self._by_address.setdefault(address_of(tensor), tensor)
        if tensor.is_leaf and tensor.requires_grad:
            had = tensor.grad
            if had is not None:  # What a watched step finds there, it has zeroed or is about to drop.
                had = had.detach().to("cpu", copy=True) if self._lasts else torch.zeros((), dtype=had.dtype)
            self._gradients.append((tensor, had))
        elif self._lasts and not isinstance(tensor, nn.Parameter) and tensor.nbytes <= _LARGEST_BATCH:
            self._keep([tensor])

    def meet_module(self, root: nn.Module) -> list[nn.Module]:
        parts = list(root.modules())
        if new := [part for part in parts if id(part) not in self._parts]:
            self._parts |= {id(part): part for part in new}
            self.roots.append(root)
            copies = self._buffers.setdefault(id(root), BufferCopies())
            self._snapshots.append(StepSnapshot(root, (), {}, new, self._device, copies))
            for weight in (weight for part in new for weight in part._parameters.values() if weight is not None):
                self.meet(weight)
        return parts

    def meet_generators(self, things: Iterable[Any]) -> None:
        for thing in things:
            if isinstance(thing, generator_types()) and id(thing) not in self._generators:
                self._generators[id(thing)] = thing, rewinder(thing)

    def meet_object(self, thing: Any) -> None:
        """A scaler or an autocast region, whose state is in its attributes."""
        if id(thing) not in self._objects:
            self._objects[id(thing)] = thing, _cloned(vars(thing))

    def before_write(self, targets: Iterable[torch.Tensor]) -> None:
        found = (self._by_address.get(address_of(target)) for target in targets if self._lasts and is_dense(target))
        self._keep([tensor for tensor in found if tensor is not None])

    def before_step(self, optimizer: Any) -> None:
        if not self._lasts or id(optimizer) in self._optimizers or self.gather():
            return
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        states = [x for state in optimizer.state.values() for x in state.values() if isinstance(x, torch.Tensor)]
        check_room([*weights, *states])
        self._keep(weights)
        devices: dict[int, torch.device] = {}

        def on_host(tensor: torch.Tensor) -> torch.Tensor:
            copy = tensor.detach().to("cpu", copy=True)
            devices[id(copy)] = tensor.device
            return copy

        kept = {weight: _cloned(state, on_host) for weight, state in optimizer.state.items()}
        self._optimizers[id(optimizer)] = optimizer, kept, devices

    def gather(self) -> bool:
        """If the model is sharded, get its whole weights, and say so. Every rank must call this at the same point."""
        if self.unsharded is None and self.is_sharded():
            self.unsharded = Unsharded(list(self._parts.values()), check_room)
        return self.unsharded is not None

    def attribute_that_holds(self, tensor: torch.Tensor) -> tuple[nn.Module, str] | None:
        places = ((part, name) for part in self._parts.values() for name, x in vars(part).items() if x is tensor)
        return next(places, None)

    def leftovers(self) -> Leftovers:
        """A replay has gradients and optimizer states of its own."""
        states = (state for optimizer, *_ in self._optimizers.values() for state in optimizer.state.values())
        tensors = [x for state in states for x in state.values() if isinstance(x, torch.Tensor)]
        return Leftovers(tensors, [] if self.unsharded else [tensor for tensor, _ in self._gradients])

    @contextmanager
    def restored(self, in_place: bool = False) -> Iterator[None]:
        """Within the block the user's own objects are as they were; afterwards, as they are now."""
        with CleanUp() as stack:
            for snapshot in reversed(self._snapshots):
                stack.enter_context(snapshot.restored())
            with unobserved():
                self._restore_tensors(stack, in_place)
                self._restore_objects(stack)
                if self.unsharded:
                    stack.enter_context(self.unsharded.in_place())
            yield

    def give_gradients(self) -> None:
        with unobserved():
            for tensor, gradient in self._gradients if not self.unsharded else ():
                if gradient is not None:
                    tensor.grad = host.moved(gradient, tensor.device).expand_as(tensor).clone()

    def _keep(self, tensors: list[torch.Tensor]) -> None:
        for tensor in tensors:
            if id(tensor) not in self._contents and is_dense(tensor) and tensor.is_leaf and not tensor.is_inference():
                self._contents[id(tensor)] = tensor, tensor.detach().to("cpu", copy=True)

    def _restore_tensors(self, stack: ExitStack, in_place: bool) -> None:
        for tensor, contents in self._contents.values():
            give_contents(stack, tensor, contents, in_place)
        for tensor, _ in self._gradients if not self.unsharded else ():
            stack.callback(setattr, tensor, "grad", tensor.grad)
            tensor.grad = None

    def _restore_objects(self, stack: ExitStack) -> None:
        for generator, rewind in self._generators.values():
            stack.callback(rewinder(generator))
            rewind()
        for thing, then in self._objects.values():
            stack.callback(refill, vars(thing), dict(vars(thing)))
            refill(vars(thing), _cloned(then))
        for optimizer, states, devices in self._optimizers.values():
            stack.callback(setattr, optimizer, "state", optimizer.state)
            optimizer.state = defaultdict(dict)
            for weight, state in states.items():
                optimizer.state[weight] = _cloned(
                    state, lambda copy, devices=devices: host.moved(copy, devices[id(copy)])
                )
            for group in optimizer.param_groups:
                stack.callback(refill, group, dict(group))


def _cloned(state: dict[Any, Any], copy: Any = torch.Tensor.clone) -> Any:
    return map_tensors(copy, state, objects=0, must_copy=lambda _: True)
