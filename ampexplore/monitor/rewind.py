"""What a step of a real loop started from: its modules, variables, tensors, optimizers and scalers."""

from __future__ import annotations

import types
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from ..analysis.words import size
from ..runtime.internals import ranks
from ..runtime.internals.compiler import COMPILED_CALL_PREFIX
from ..runtime.internals.dispatcher import unobserved
from ..runtime.internals.hook_points import refill
from ..runtime.internals.modules import own_buffers, own_parameters
from ..runtime.internals.storage import address_of, is_dense
from ..runtime.internals.structures import map_tensors, named_tensors
from ..runtime.internals.tensors import gradient_hooks_of, version_of
from ..runtime.memory import host
from ..runtime.program.generators import generator_types, rewinder
from ..runtime.program.interrupts import CleanUp
from ..runtime.program.program import Leftovers
from ..runtime.program.snapshot import give_contents
from ..runtime.program.variables import Reach, Variables
from .effects import possible_effect
from .optimizers import holds_optimizer, wraps_optimizer
from .unsharded import Unsharded

_LARGEST_BATCH = 2**26  # Bytes. A larger tensor is a whole dataset, which stays as it is.
_SMALL_BUFFER = 2**16
_PLAIN = (bool, int, float, str, types.NoneType, torch.Tensor)
_TORCHS_OWN = ("state", "param_groups", "defaults")


class WillNotFit(RuntimeError):
    """The host has no room for a copy."""


def check_room(tensors: Iterable[torch.Tensor]) -> None:
    needed, free = sum(tensor.numel() * tensor.itemsize for tensor in tensors), host.free_share()
    if needed > free:
        raise WillNotFit(
            f"a copy of the weights and their state takes {size(needed)} of memory, "
            f"and this process's share of the host is {size(free)}"
        )


class Carried:
    """What one step of a loop leaves for the next, so that a `Rewind` is cheap. What a step did not use is dropped."""

    def __init__(self) -> None:
        self._now: dict[int, Any] = {}
        self._before: dict[int, Any] = {}

    def next_step(self) -> None:
        self._before, self._now = self._now, {}

    def reach(self, root: Any) -> Reach:
        key = id(root)
        self._now[key] = self._now.get(key) or self._before.get(key) or Reach([root])
        return self._now[key]

    def copy_of(self, buffer: torch.Tensor) -> torch.Tensor:
        """Forward may write its buffers. Large ones, such as masks, are copied again only once they have changed."""
        _, version, copy = self._before.get(id(buffer), (None, None, None))
        # Batch norm writes its statistics without counting a version.
        if copy is None or version != version_of(buffer) or buffer.numel() <= _SMALL_BUFFER:
            copy = buffer.detach().clone()
        self._now[id(buffer)] = buffer, version_of(buffer), copy
        return copy


class Rewind:
    """Unless it `lasts`, it is used before the step has changed any weight, and copies only the buffers."""

    def __init__(self, lasts: bool, carried: Carried | None = None) -> None:
        self._lasts, self._carried = lasts, carried or Carried()
        self.loses_gradients = False  # Something takes them out of `.grad` during backward.
        self.refusal = ""  # Why the weights or their state could not be kept.
        self.may_gather = True  # The other ranks do the same.
        self.roots: list[nn.Module] = []
        self.unsharded: Unsharded | None = None
        self._parts: dict[int, nn.Module] = {}
        self._variables: list[Variables] = []
        self._code: dict[int, Any] = {}
        self._attributes: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self._own_attributes: list[tuple[dict[str, Any], dict[str, Any]]] = []  # Of optimizers.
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

    def modules(self) -> list[nn.Module]:
        return list(self._parts.values())

    def is_sharded(self) -> bool:
        return ranks.has_peers() and ranks.is_sharded(self.roots, ())

    def can_be_gathered(self) -> bool:
        return ranks.has_peers() and any(map(ranks.is_fsdp2, self._parts.values()))

    def obstacle(self) -> str:
        """Why this process cannot run the step again by itself, if it cannot."""
        if self.is_sharded():
            return "" if self.unsharded else "the model is sharded, so one rank cannot run it by itself"
        if driver := next(filter(holds_optimizer, self.roots), None):
            return f"{type(driver).__name__} keeps the gradients and the loss scale in an optimizer of its own"
        return "hooks take the gradients away during backward" if self.loses_gradients else self.refusal

    def can_run_forward(self) -> bool:
        """Whether it has whole weights, so that only backward is in the way. ZeRO-3 leaves empty ones in the model."""
        return not (self.is_sharded() or self.refusal) and all(weight.numel() for weight in self.weights())

    def trace(self) -> str:
        """What a replay would change for the rest of the loop, if anything."""
        streams = filter(None, (variables.stream() for variables in self._variables))
        return next((f"it may draw from `{name}`, which cannot be put back" for name in streams), "")

    def possible_trace(self) -> str:
        """What a replay might change. That is worth the risk for a fault, and not for a step that may be healthy."""
        with unobserved():
            return self.trace() or possible_effect(list(self._code.values()), self.modules(), self.weights())

    def versions(self) -> list[int]:
        with unobserved():
            return [version_of(weight) for weight in self.weights() if not weight.is_inference()]

    def keep_update(self, optimizer: Any) -> None:
        """The optimizer is about to take a step that must run again too."""
        self.make_last()
        self._lasts = True
        try:
            with unobserved():
                self.before_step(optimizer)
        except WillNotFit as refusal:
            self.refusal = str(refusal)

    def make_last(self, weights: Iterable[torch.Tensor] = ()) -> None:
        """Copy the weights and the batch to the host, since the loop is about to change them."""
        if self.unsharded:
            return
        with unobserved():
            for weight in weights:
                self.meet(weight)
            tensors = [t for t in self._met.values() if is_dense(t) and (t.requires_grad or t.nbytes <= _LARGEST_BATCH)]
            try:
                check_room(tensor for tensor in tensors if id(tensor) not in self._contents)
            except WillNotFit as refusal:
                self.refusal = str(refusal)
            else:
                self._keep(tensors)

    def zero_nonfinite(self) -> None:
        """Replays start with zero in the place of each inf and NaN of the weights and the optimizers' state."""
        states = [kept for _, kept, _ in self._optimizers.values()]
        copies = [copy for _, copy in self._contents.values()]
        for _, tensor in named_tensors([copies, [list(state.values()) for state in states]]):
            if tensor.is_floating_point():
                tensor.nan_to_num_(0, 0, 0)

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
            for hook in gradient_hooks_of(tensor):
                self.meet_code(hook)
        elif self._lasts and not isinstance(tensor, nn.Parameter) and tensor.nbytes <= _LARGEST_BATCH:
            self._keep([tensor])

    def meet_module(self, root: nn.Module) -> list[nn.Module]:
        parts = list(root.modules())
        if new := [part for part in parts if id(part) not in self._parts]:
            self._parts |= {id(part): part for part in new}
            self.roots.append(root)
            self.meet_code(root)
            for part in new:
                self._meet_attributes(part)
            for weight in (weight for part in new for weight in own_parameters(part).values() if weight is not None):
                self.meet(weight)
        return parts

    def meet_code(self, code: Any) -> None:
        """A module or a function, for the variables that it can reach."""
        if id(code) not in self._code:
            self._code[id(code)] = code
            self._variables.append(Variables(self._carried.reach(code)))

    def meet_generators(self, things: Iterable[Any]) -> None:
        for thing in things:
            if isinstance(thing, generator_types()) and id(thing) not in self._generators:
                self._generators[id(thing)] = thing, rewinder(thing)

    def meet_object(self, thing: Any) -> None:
        """A scaler or an autocast region, whose state is in its attributes."""
        if id(thing) not in self._objects:
            self._objects[id(thing)] = thing, _cloned(vars(thing))

    def before_write(self, targets: Iterable[torch.Tensor], is_in_doubt: bool = False) -> None:
        """`is_in_doubt`: the step has a loss that has not been judged, so even one that does not last may be needed."""
        if is_in_doubt and not self._lasts:
            self._keep([target for target in targets if isinstance(target, nn.Parameter)])
        found = (self._by_address.get(address_of(target)) for target in targets if self._lasts and is_dense(target))
        self._keep([tensor for tensor in found if tensor is not None])

    def note_stepper(self, stepper: Any) -> None:
        if not isinstance(stepper, (torch.optim.Optimizer, torch.amp.GradScaler)) and wraps_optimizer(stepper):
            self.refusal = f"{type(stepper).__name__} updates copies of the weights that it keeps itself"

    def before_step(self, optimizer: Any) -> None:
        if not self._lasts or id(optimizer) in self._optimizers or self.gather() or self.obstacle():
            return
        self._own_attributes.append((vars(optimizer), dict(vars(optimizer))))
        own = [thing for name, thing in vars(optimizer).items() if name not in _TORCHS_OWN]
        self._variables.append(Variables(Reach([type(optimizer), *own])))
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
            if not self.may_gather:
                raise RuntimeError("the model is sharded, and the other ranks do not run under ampexplore")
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
            for variables in reversed(self._variables):
                stack.enter_context(variables.restored())
            for table, then in reversed(self._attributes):
                _restore_plain(stack, table, then)
            for engine in filter(holds_optimizer, self.roots):  # Its own forward would prepare for a backward.
                if len(models := list(engine.children())) == 1:
                    set_for_now(stack, vars(engine), "forward", models[0])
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
                    layout = torch.preserve_format if gradient.dim() else torch.contiguous_format
                    tensor.grad = host.moved(gradient, tensor.device).expand_as(tensor).clone(memory_format=layout)

    def _meet_attributes(self, module: nn.Module) -> None:
        for table in (vars(module), own_buffers(module)):
            if isinstance(table, dict):  # TorchScript keeps its own.
                self._attributes.append((table, table.copy()))
        for buffer in own_buffers(module).values():
            if buffer is None or nn.parameter.is_lazy(buffer) or not is_dense(buffer) or buffer.is_inference():
                continue
            if id(buffer) not in self._contents:
                self._contents[id(buffer)] = buffer, self._carried.copy_of(buffer)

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
        for table, then in self._own_attributes:
            stack.callback(refill, table, dict(table))
            refill(table, then)
        for optimizer, states, devices in self._optimizers.values():
            stack.callback(setattr, optimizer, "state", optimizer.state)
            optimizer.state = defaultdict(dict)
            for weight, state in states.items():
                optimizer.state[weight] = _cloned(
                    state, lambda copy, devices=devices: host.moved(copy, devices[id(copy)])
                )
            for group in optimizer.param_groups:
                stack.callback(refill, group, dict(group))


def _restore_plain(stack: ExitStack, table: dict[str, Any], then: dict[str, Any]) -> None:
    for name, thing in then.items():
        if isinstance(thing, _PLAIN) and not name.startswith(COMPILED_CALL_PREFIX):
            set_for_now(stack, table, name, thing)
    for name in [name for name, thing in table.items() if name not in then and type(thing) in (int, float)]:
        stack.callback(table.__setitem__, name, table.pop(name))  # A counter that began as an attribute of the class.


def set_for_now(stack: ExitStack, table: dict[str, Any], name: str, thing: Any) -> None:
    stack.callback(partial(table.__setitem__, name, table[name]) if name in table else partial(table.pop, name, None))
    table[name] = thing


def _cloned(state: dict[Any, Any], copy: Any = torch.Tensor.clone) -> Any:
    return map_tensors(copy, state, objects=0, must_copy=lambda _: True)
