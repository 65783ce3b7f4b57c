"""The Python state of a `Rewind`: variables, and the attributes of modules, scalers, regions and optimizers."""

from __future__ import annotations

import types
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

from ..runtime.internals.compiler import COMPILED_CALL_PREFIX
from ..runtime.internals.hook_points import refill, refill_on_close
from ..runtime.internals.modules import own_buffers
from ..runtime.internals.structures import map_tensors
from ..runtime.memory import host
from ..runtime.program.generators import generator_types, rewinder
from ..runtime.program.variables import Reach, Variables

_PLAIN = (bool, int, float, str, types.NoneType, torch.Tensor)
_OF_EVERY_OPTIMIZER = ("state", "param_groups", "defaults")

_Attributes = dict[str, Any]


class KeptObjects:
    """Each `keep_` method notes the present state of one kind of object. The first state that is noted counts."""

    def __init__(self) -> None:
        self._variables: list[Variables] = []
        self._module_tables: list[tuple[_Attributes, _Attributes]] = []  # Each live table, and a copy of it.
        self._generators: dict[int, tuple[Any, Callable[[], object]]] = {}
        self._amp_objects: dict[int, tuple[Any, _Attributes]] = {}
        self._optimizers: dict[int, _KeptOptimizer] = {}

    def keep_variables(self, reach: Reach) -> None:
        self._variables.append(Variables(reach))

    def keep_attributes(self, module: nn.Module) -> None:
        """Those of this module alone, and which tensor each of its buffers is."""
        for table in (vars(module), own_buffers(module)):
            if isinstance(table, dict):  # TorchScript keeps its own.
                self._module_tables.append((table, table.copy()))

    def keep_generators(self, things: Iterable[Any]) -> None:
        """The random generators among these."""
        for thing in things:
            if isinstance(thing, generator_types()) and id(thing) not in self._generators:
                self._generators[id(thing)] = thing, rewinder(thing)

    def keep_amp_object(self, thing: Any) -> None:
        """A scaler or an autocast region, whose state is in its attributes."""
        if id(thing) not in self._amp_objects:
            self._amp_objects[id(thing)] = thing, _copied(vars(thing))

    def keep_optimizer(self, optimizer: Any) -> None:
        """Its attributes, the variables that its code reaches, and a copy of its state on the host."""
        own = [thing for name, thing in vars(optimizer).items() if name not in _OF_EVERY_OPTIMIZER]
        self.keep_variables(Reach([type(optimizer), *own]))
        self._optimizers[id(optimizer)] = _KeptOptimizer(optimizer)

    def has_optimizer(self, optimizer: Any) -> bool:
        return id(optimizer) in self._optimizers

    def optimizers(self) -> list[Any]:
        return [kept.optimizer for kept in self._optimizers.values()]

    def copies_of_states(self) -> list[Any]:
        """What was kept of the optimizers' state, for each of their weights."""
        return [state for kept in self._optimizers.values() for state in kept.states.values()]

    def stream(self) -> str:
        """The name of an iterator or a queue that the code can draw from, or ""."""
        for variables in self._variables:
            if name := variables.stream():
                return name
        return ""

    def restore_code(self, stack: ExitStack) -> None:
        """Until `stack` closes, the variables and the modules' attributes are as they were."""
        for variables in reversed(self._variables):
            stack.enter_context(variables.restored())
        for table, then in reversed(self._module_tables):
            _restore_plain(stack, table, then)

    def restore_torchs_objects(self, stack: ExitStack) -> None:
        """Until `stack` closes, the generators, scalers, regions and optimizers are as they were."""
        for generator, rewind in self._generators.values():
            stack.callback(rewinder(generator))
            rewind()
        for thing, then in self._amp_objects.values():
            refill_on_close(stack, vars(thing))
            refill(vars(thing), _copied(then))
        for kept in self._optimizers.values():
            kept.restore_attributes(stack)
        for kept in self._optimizers.values():  # After all attributes, since one may wrap another.
            kept.restore_states(stack)


class _KeptOptimizer:
    """An optimizer as it was before its step. `states` has each weight's state, on the host."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer
        self._attributes = dict(vars(optimizer))
        self._devices: dict[int, torch.device] = {}  # Where each copy came from.
        self.states = {weight: _copied(state, self._to_host) for weight, state in optimizer.state.items()}

    def restore_attributes(self, stack: ExitStack) -> None:
        refill_on_close(stack, vars(self.optimizer))
        refill(vars(self.optimizer), self._attributes)

    def restore_states(self, stack: ExitStack) -> None:
        optimizer = self.optimizer
        stack.callback(setattr, optimizer, "state", optimizer.state)
        optimizer.state = defaultdict(dict)
        for weight, state in self.states.items():
            optimizer.state[weight] = _copied(state, self._to_device)
        for group in optimizer.param_groups:  # A replay sets the step's own learning rate there.
            refill_on_close(stack, group)

    def _to_host(self, tensor: torch.Tensor) -> torch.Tensor:
        copy = tensor.detach().to("cpu", copy=True)
        self._devices[id(copy)] = tensor.device
        return copy

    def _to_device(self, copy: torch.Tensor) -> torch.Tensor:
        return host.moved(copy, self._devices[id(copy)])


def set_for_now(stack: ExitStack, table: _Attributes, name: str, thing: Any) -> None:
    """Until `stack` closes, the table has this entry."""
    if name in table:
        stack.callback(table.__setitem__, name, table[name])
    else:
        stack.callback(partial(table.pop, name, None))
    table[name] = thing


def _restore_plain(stack: ExitStack, table: _Attributes, then: _Attributes) -> None:
    """Put back a module's numbers, strings and tensors. Its code and its hooks stay, since a fix may have set them."""
    for name, thing in then.items():
        if isinstance(thing, _PLAIN) and not name.startswith(COMPILED_CALL_PREFIX):
            set_for_now(stack, table, name, thing)
    # Such a counter began as an attribute of the class.
    new_counters = [name for name, thing in table.items() if name not in then and type(thing) in (int, float)]
    for name in new_counters:
        stack.callback(table.__setitem__, name, table.pop(name))


def _copied(state: dict[Any, Any], copy: Callable[[Any], Any] = torch.Tensor.clone) -> Any:
    """New containers, with a `copy` of each tensor."""
    return map_tensors(copy, state, objects=0, must_copy=lambda _: True)
