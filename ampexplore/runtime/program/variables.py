"""The Python state that the user's code can reach by name: globals, closures, class attributes and their contents.

The undo journal leaves these alone. A step of a real loop runs again only if they can be put back.
"""

from __future__ import annotations

import dis
import functools
import io
import itertools
import queue
import types
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ..internals import frames
from ..internals.modules import hooks_of_module
from . import objects
from .generators import generator_types, rewinder
from .interrupts import CleanUp
from .names import MODULE_PLUMBING
from .objects import Restorer

_MOST_OBJECTS, _MOST_PARTS = 5_000, 64
_MOST_ITEMS_EACH_STEP = 1_000  # A longer container is a log or a data set, and too long to copy at every step.
_CODE = (types.FunctionType, types.MethodType, types.BuiltinFunctionType, functools.partial, type, types.ModuleType)


class Reach:
    """Where some modules and functions keep Python state. The search is slow, so one `Reach` serves many steps.

    `stream` names an iterator or a queue that they can draw from, which nothing can put back.
    """

    def __init__(self, roots: Iterable[Any]) -> None:
        self.roots, self.stream = list(roots), ""
        self._names: list[tuple[Any, str]] = []  # Each in a dict of globals, or in a class.
        self._cells: list[types.CellType] = []
        self._holders: list[Any] = []
        self._generators: list[Any] = []
        seen: dict[int, Any] = {}
        waiting = deque(("", root) for root in self.roots)
        while waiting and len(seen) < _MOST_OBJECTS:
            name, thing = waiting.popleft()
            if id(thing) not in seen and type(thing) not in objects.ATOMS:
                seen[id(thing)] = thing
                waiting += self._visit(name, thing)
        self.found = list(seen.values())

    def restorers(self, most_items: int | None = None) -> list[Restorer]:
        """Functions that put back the present state. Names of code are left out, since a fix may wrap it."""
        found = [rewinder(generator) for generator in self._generators]
        for owner, name in self._names:
            table = vars(owner) if isinstance(owner, type) else owner
            if name in table and not issubclass(type(table[name]), _CODE):
                assign = type.__setattr__ if isinstance(owner, type) else dict.__setitem__
                found.append(functools.partial(assign, owner, name, table[name]))
        for cell in self._cells:
            if cell != types.CellType() and not issubclass(type(cell.cell_contents), _CODE):
                found.append(functools.partial(setattr, cell, "cell_contents", cell.cell_contents))
        for holder in self._holders:
            is_long = most_items and type(holder) in objects.CONTAINERS and len(holder) > most_items
            if not is_long:
                found += objects.restorers_of(holder)
        return found

    def _visit(self, name: str, thing: Any) -> Iterable[tuple[str, Any]]:
        """Note what a thing holds itself, and give what lies within it."""
        kind = type(thing)
        if issubclass(kind, nn.Module):
            return _within_module(thing)
        if issubclass(kind, generator_types()):
            self._generators.append(thing)
        elif kind is types.FunctionType:
            return self._visit_function(thing)
        elif kind is types.MethodType:
            return [(name, thing.__func__), (name, thing.__self__)]
        elif kind is types.BuiltinMethodType and type(thing.__self__) in objects.CONTAINERS:
            return [(name, thing.__self__)]
        elif issubclass(kind, functools.partial):
            return [(name, part) for part in (thing.func, *objects.bound_to(thing))]
        elif issubclass(kind, type):
            return self._visit_class(thing)
        elif issubclass(kind, types.ModuleType):
            return self._visit_python_module(thing)
        elif _is_stream(kind):
            self.stream = self.stream or name or kind.__name__
        elif _is_holder(thing):
            self._holders.append(thing)
            parts = itertools.islice(objects.parts_of(thing), _MOST_PARTS)
            return [(name, kind), *((name, part) for part in parts)]
        return ()

    def _visit_function(self, function: types.FunctionType) -> Iterable[tuple[str, Any]]:
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        enclosed = [(name, cell.cell_contents) for name, cell in cells if cell != types.CellType()]
        if frames.owner(function.__code__.co_filename) != "user":  # It may be a decorator's wrapper.
            return [(name, thing) for name, thing in enclosed if issubclass(type(thing), (*_CODE[:4], nn.Module))]
        space, names = function.__globals__, _globals_of(function.__code__)
        self._names += [(space, name) for name in names]
        self._cells += function.__closure__ or ()
        self._holders.append(vars(function))
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        named = [(name, space[name]) for name in names if name in space]
        return [*enclosed, *named, *(("", default) for default in defaults)]

    def _visit_class(self, kind: type) -> Iterator[tuple[str, Any]]:
        for owner in filter(objects.is_written_by_user, kind.__mro__):
            for name, member in vars(owner).items():
                if isinstance(member, (staticmethod, classmethod)):
                    yield name, member.__func__
                elif isinstance(member, property):
                    yield name, member.fget
                elif isinstance(member, types.FunctionType):
                    yield name, member
                elif not name.startswith("__"):
                    self._names.append((owner, name))
                    yield name, member

    def _visit_python_module(self, module: types.ModuleType) -> Iterable[tuple[str, Any]]:
        """As in `settings.step += 1`."""
        file = vars(module).get("__file__")
        if not isinstance(file, str) or frames.owner(file) != "user":
            return ()
        members = [(name, thing) for name, thing in vars(module).items() if not name.startswith("__")]
        self._names += [(vars(module), name) for name, _ in members]
        return [(name, thing) for name, thing in members if not issubclass(type(thing), types.ModuleType)]


class Variables:
    """The state within a `Reach`, as it is now."""

    def __init__(self, reach: Reach) -> None:
        self._reach, self._then = reach, reach.restorers(_MOST_ITEMS_EACH_STEP)

    def stream(self) -> str:
        return Reach(self._reach.roots).stream

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Within the block all is as it was; afterwards, as it is now."""
        with CleanUp() as stack:
            # The names may lead to other objects than they did.
            for restore in (*self._reach.restorers(), *Reach(self._reach.roots).restorers()):
                stack.callback(restore)
            for restore in self._then:
                restore()
            yield


def _within_module(module: nn.Module) -> Iterator[tuple[str, Any]]:
    for part in module.modules():
        yield "", type(part)
        attributes = vars(part)
        yield from ((name, attributes[name]) for name in attributes.keys() - MODULE_PLUMBING)
        yield from (("", hook) for hook in hooks_of_module(part))


def _is_stream(kind: type) -> bool:
    """A file is an iterator too, but a step writes to it."""
    is_iterator = hasattr(kind, "__next__") and not issubclass(kind, io.IOBase)
    return issubclass(kind, queue.Queue) or (is_iterator and not objects.is_written_by_user(kind))


def _is_holder(thing: Any) -> bool:
    """A library's objects are left out: a trainer leads to everything, and the undo journal has those of a module."""
    kind = type(thing)
    if issubclass(kind, (torch.Tensor, *objects.STATEFUL)):
        return False
    is_container = issubclass(kind, (*objects.CONTAINERS, tuple, *objects.STANDARD_RECORDS))
    return is_container or objects.is_small_array(thing) or objects.is_written_by_user(kind)


@functools.lru_cache(maxsize=4096)
def _globals_of(code: types.CodeType) -> frozenset[str]:
    own = {step.argval for step in dis.get_instructions(code) if step.opname.endswith("_GLOBAL")}
    inner = (_globals_of(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return frozenset(own.union(*inner))
