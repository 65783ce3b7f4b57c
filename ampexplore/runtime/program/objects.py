"""Walks through Python's containers and plain objects, and puts their contents back."""

from __future__ import annotations

import argparse
import collections
import functools
import io
import itertools
import operator
import sys
import threading
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from ..internals import frames
from .generators import generator_types

Restorer = Callable[[], object]

STATEFUL = (nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler)
ATOMS = frozenset([types.NoneType, bool, int, float, str, bytes, torch.dtype, torch.device])
CONTAINERS = (OrderedDict, dict, list, set, deque)
_CALLABLES = (types.FunctionType, types.MethodType, functools.partial)
STANDARD_RECORDS = (types.SimpleNamespace, argparse.Namespace, collections.UserDict, collections.UserList)
_RESOURCES = (io.IOBase, threading.Thread, types.GeneratorType)
_RESOURCE_PACKAGES = frozenset("_thread threading queue _queue multiprocessing socket sqlite3 asyncio".split())
# A step may refer to a whole data set. What lies nearest is visited first.
_OBJECT_DEPTH, _MOST_OWNED, _MOST_SEARCHED, _MOST_SEARCHED_ITEMS = 4, 50_000, 2_000, 64
_MOST_ARRAY_BYTES = 2**24


def owned_by(roots: Iterable[Any], seen: dict[int, Any]) -> Iterator[Any]:
    """The containers, objects, tensors and generators in `roots`. What is `STATEFUL` is given, but not entered."""
    ends = (torch.Tensor, *STATEFUL, *generator_types())
    queue, room = deque((root, _OBJECT_DEPTH) for root in roots), _MOST_OWNED
    while queue:
        thing, depth = queue.popleft()
        if id(thing) in seen:
            continue
        if _is_empty_container(thing):
            seen[id(thing)] = thing
            yield thing
            continue
        kind = type(thing)
        is_container = issubclass(kind, (*CONTAINERS, tuple))
        if is_container or issubclass(kind, ends) or is_small_array(thing) or (depth and _is_plain_object(thing)):
            seen[id(thing)] = thing
            yield thing
            if not issubclass(kind, ends) and (parts := list(itertools.islice(parts_of(thing), room))):
                room -= len(parts)
                queue += ((part, depth - (not is_container)) for part in parts if type(part) not in ATOMS)


def _is_empty_container(thing: Any) -> bool:
    """Most of what a model owns is this: each module has a dozen tables for hooks."""
    return type(thing) in CONTAINERS and not thing


def referred_to(roots: Iterable[Any]) -> Iterator[Any]:
    """The generators, NumPy views of tensors and all that is `STATEFUL` in the code's closure and its globals."""
    generators, queue = generator_types(), deque(roots)
    seen: dict[int, Any] = {}
    while queue and len(seen) < _MOST_SEARCHED:
        if id(thing := queue.popleft()) in seen:
            continue
        seen[id(thing)], kind = thing, type(thing)
        parts: Iterable[Any] = ()
        if issubclass(kind, (*STATEFUL, *generators)) or _is_view_of_a_tensor(thing):
            yield thing
        if issubclass(kind, nn.Module):
            parts = [method for one in {type(part) for part in thing.modules()} for method in _methods(one)]
        elif issubclass(kind, _CALLABLES):
            parts = _variables(thing)
        elif issubclass(kind, (*CONTAINERS, tuple)):
            parts = itertools.islice(parts_of(thing), _MOST_SEARCHED_ITEMS)
        elif _is_users(kind):
            parts = [*parts_of(thing), *_methods(kind)]
        queue += (part for part in parts if type(part) not in ATOMS)


def bound_to(fn: Any) -> list[Any]:
    """The arguments that a callable brings along: its `self`, or those of a partial."""
    if isinstance(fn, functools.partial):
        return [*bound_to(fn.func), *fn.args, *fn.keywords.values()]
    return [fn.__self__ if isinstance(fn, types.MethodType) else fn]


def restorers_of(thing: Any) -> Iterator[Restorer]:
    """For its own items and attributes, and not for what lies within those."""
    if _is_empty_container(thing):
        yield thing.clear
        return
    kind = type(thing)
    for base in CONTAINERS:
        if issubclass(kind, base):
            yield _container_restorer(thing, base)
            break
    if kind in CONTAINERS:
        return
    if is_small_array(thing):
        yield functools.partial(thing.__setitem__, ..., thing.copy())
    if (attributes := _instance_dict(thing)) is not None:
        yield _container_restorer(attributes, dict)
    for slot in _slots(kind):
        yield functools.partial(_refill_slot, slot, thing, _in_slot(slot, thing))


def _container_restorer(container: Any, base: Any) -> Restorer:
    """It uses the methods of `base`, since a subclass may forbid its own."""
    before = _items(container, base)

    def restore() -> None:
        if len(now := _items(container, base)) == len(before) and all(map(operator.is_, now, before)):
            return
        base.clear(container)
        if issubclass(base, dict):
            for key, item in zip(before, before[len(before) // 2 :], strict=False):
                base.__setitem__(container, key, item)
        else:
            (set.update if base is set else base.extend)(container, before)

    return restore


def _items(container: Any, base: Any) -> list[Any]:
    """Of a dict, the keys and then the values."""
    return [*base.keys(container), *base.values(container)] if issubclass(base, dict) else [*base.__iter__(container)]


def parts_of(thing: Any) -> Iterable[Any]:
    kind = type(thing)
    if kind in CONTAINERS or kind is tuple:
        return thing.values() if isinstance(thing, dict) else thing
    base: Any = next((base for base in (*CONTAINERS, tuple) if issubclass(kind, base)), None)
    items = () if base is None else base.values(thing) if issubclass(base, dict) else base.__iter__(thing)
    in_slots = [item for slot in _slots(kind) for item in _in_slot(slot, thing)]
    return itertools.chain((_instance_dict(thing) or {}).values(), in_slots, items)


def _is_plain_object(thing: Any) -> bool:
    """One that holds a file, a thread or an iterator cannot go back without it, and so is left alone."""
    return _is_users(type(thing)) and not any(_is_resource(type(part)) for part in parts_of(thing))


def _is_users(kind: type) -> bool:
    """Whether a class is neither Python's nor torch's. Those keep state of their own elsewhere."""
    if issubclass(kind, (type, types.ModuleType, *_RESOURCES)):
        return False
    is_foreign = _package(kind) in sys.stdlib_module_names or _package(kind) in ("torch", "numpy", "ampexplore")
    return issubclass(kind, STANDARD_RECORDS) or not is_foreign


def _is_resource(kind: type) -> bool:
    is_opaque_iterator = hasattr(kind, "__next__") and not _is_users(kind)
    return is_opaque_iterator or issubclass(kind, _RESOURCES) or _package(kind) in _RESOURCE_PACKAGES


def _package(owner: Any) -> str:
    return str(owner.__module__).partition(".")[0]


def is_small_array(thing: Any) -> bool:
    is_array = type(thing) is getattr(sys.modules.get("numpy"), "ndarray", None)
    return is_array and thing.flags.writeable and thing.nbytes <= _MOST_ARRAY_BYTES


def _is_view_of_a_tensor(thing: Any) -> bool:
    """A write through such an array changes the tensor, and no op tells of it."""
    if not is_small_array(thing):
        return False
    owner = thing.base.base if type(thing.base) is type(thing) else thing.base
    return isinstance(owner, torch.Tensor)


def _instance_dict(thing: Any) -> dict[str, Any] | None:
    """Found without the object's own `__getattr__`, which may do anything."""
    with suppress(AttributeError, TypeError):
        return found if isinstance(found := object.__getattribute__(thing, "__dict__"), dict) else None
    return None


def _slots(kind: type) -> list[Any]:
    classes = (one for one in kind.__mro__ if "__slots__" in vars(one))
    return [slot for one in classes for slot in vars(one).values() if type(slot) is types.MemberDescriptorType]


def _in_slot(slot: Any, thing: Any) -> list[Any]:
    with suppress(AttributeError):
        return [slot.__get__(thing)]
    return []


def _refill_slot(slot: Any, thing: Any, before: list[Any]) -> None:
    if before:
        slot.__set__(thing, *before)
    elif _in_slot(slot, thing):
        slot.__delete__(thing)


def _methods(kind: type) -> list[Any]:
    members = (member for one in kind.__mro__ if is_written_by_user(one) for member in vars(one).values())
    return [member.__func__ if type(member) is staticmethod else member for member in members]


def _variables(fn: Any) -> list[Any]:
    if isinstance(fn, functools.partial):
        return [fn.func, *bound_to(fn)]
    if isinstance(fn, types.MethodType):
        return [fn.__func__, fn.__self__]
    cells = [cell.cell_contents for cell in fn.__closure__ or () if cell != types.CellType()]
    if frames.owner(fn.__code__.co_filename) != "user":  # It may be a decorator's wrapper.
        return [thing for thing in cells if issubclass(type(thing), (*_CALLABLES, *STATEFUL))]
    named = [fn.__globals__[name] for name in _global_names(fn.__code__) if name in fn.__globals__]
    return [*cells, *named, *(fn.__defaults__ or ()), *(fn.__kwdefaults__ or {}).values()]


def _global_names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _global_names(constant)


def is_written_by_user(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return _is_users(kind) and (file is None or frames.owner(file) == "user")
