"""Finds and replaces the tensors in what users pass in and get back."""

from __future__ import annotations

import copy
import dataclasses
import itertools
import types
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import nn

from .trees import tree_flatten, tree_is_leaf

_MAX_OBJECT_DEPTH = 3
_NOT_DATA = (nn.Module, torch.optim.Optimizer, type, types.ModuleType, types.FunctionType, types.MethodType)


def named_tensors(thing: Any, name: str = "", objects: int = 0) -> Iterator[tuple[str, torch.Tensor]]:
    """Tensors in pytrees, mappings and dataclasses, and in plain objects `objects` levels deep."""
    return ((place, leaf) for place, leaf in named_leaves(thing, name, objects) if isinstance(leaf, torch.Tensor))


def named_leaves(
    thing: Any, name: str = "", objects: int = 0, around: tuple[int, ...] = (), whole: type = torch.Tensor
) -> Iterator[tuple[str, Any]]:
    """All that those containers hold. A tensor, and a container of the type `whole`, is not looked into.

    `around` has the ids of the containers that this one is in, since it may lead back to them.
    """
    if isinstance(thing, (torch.Tensor, whole)):
        yield name, thing
        return
    if id(thing) in around:
        return
    around += (id(thing),)
    if isinstance(thing, Mapping):
        for key, item in thing.items():
            yield from named_leaves(item, f"{name}[{key!r}]", objects, around, whole)
    elif not tree_is_leaf(thing):
        fields = getattr(thing, "_fields", None)
        for index, item in enumerate(_children(thing)[0]):
            place = f"{name}.{fields[index]}" if fields else f"{name}[{index}]"
            yield from named_leaves(item, place, objects, around, whole)
    elif _is_record(thing, objects):
        for key, item in _attributes(thing).items():
            yield from named_leaves(item, f"{name}.{key}", max(objects - 1, 0), around, whole)
    else:
        yield name, thing


def all_tensors(thing: Any, name: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    return named_tensors(thing, name, _MAX_OBJECT_DEPTH)


def map_tensors(
    change: Callable[[Any], Any],
    thing: Any,
    objects: int = _MAX_OBJECT_DEPTH,
    must_copy: Callable[[Any], bool] = lambda _: False,
    around: tuple[int, ...] = (),
    kind: type | tuple[type, ...] = torch.Tensor,
) -> Any:
    """A copy with each tensor, or other `kind`, changed. An unchanged container is copied only if it `must_copy`."""
    if isinstance(thing, kind):
        return change(thing)
    if id(thing) in around:
        return thing
    around += (id(thing),)
    if not tree_is_leaf(thing):
        old, spec = _children(thing)
        new = [map_tensors(change, item, objects, must_copy, around, kind) for item in old]
        is_same = all(a is b for a, b in zip(old, new, strict=True))
        return thing if is_same and not must_copy(thing) else spec.unflatten(new)
    if isinstance(thing, MutableMapping):
        parts, put = dict(thing), type(thing).__setitem__
    elif _is_record(thing, objects):
        parts, put, objects = _attributes(thing), object.__setattr__, max(objects - 1, 0)
    else:
        return thing
    mapped = {key: map_tensors(change, item, objects, must_copy, around, kind) for key, item in parts.items()}
    changed = {key: item for key, item in mapped.items() if item is not parts[key]}
    result = _copied(thing) if changed or must_copy(thing) else thing
    for key, item in changed.items():
        put(result, key, item)
    return result


def _copied(thing: Any) -> Any:
    try:
        return copy.copy(thing)
    except KeyError:  # Python 3.10 asks for `__getstate__`, which a dict that gives its items as attributes lacks.
        twin = dict.__new__(type(thing))
        dict.update(twin, thing)
        return twin


def _children(tree: Any) -> tuple[list[Any], Any]:
    asked = itertools.count()  # The first question is about the tree itself, which may also be its own child.
    return tree_flatten(tree, is_leaf=lambda _: next(asked) > 0)


def _is_record(thing: Any, objects: int) -> bool:
    if isinstance(thing, _NOT_DATA):
        return False
    if isinstance(thing, (types.SimpleNamespace, torch.distributions.Distribution)):
        return True
    return dataclasses.is_dataclass(thing) or (objects > 0 and hasattr(thing, "__dict__"))


def _attributes(thing: Any) -> dict[str, Any]:
    if dataclasses.is_dataclass(thing):
        return {field.name: getattr(thing, field.name, None) for field in dataclasses.fields(thing)}
    return dict(vars(thing))
