"""Finds what the user calls the objects that pasted code refers to."""

from __future__ import annotations

import sys
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

from torch import nn

from ..model.repair import Spelling
from ..runtime.internals import command, frames
from ..runtime.internals.modules import own_children
from ..runtime.program.names import MODULE_PLUMBING
from ..runtime.program.program import Program
from ..runtime.program.request import plain_callable
from .patch_targets import TAKEN_NAMES, unwrapped

Scope = dict[str, Any]

_MOST_OBJECTS = 20_000
_MOST_ITEMS = 64  # A longer list or dict holds data.


class UsersNames:
    """Looks in the notebook, the script or the function from which the repair was asked for."""

    def __init__(self, program: Program) -> None:
        self._program, self._scopes = program, _scopes(program.is_taped)

    def shown(self, variables: dict[str, Any]) -> dict[str, Spelling]:
        """For each variable that the user can reach, how."""
        found = {variable: self._spelling(thing, variable) for variable, thing in variables.items()}
        return {variable: spelling for variable, spelling in found.items() if spelling}

    def needed(self, variables: dict[str, Any]) -> dict[str, Spelling]:
        """For each variable whose name means another object to the user, or is only that of an attribute."""
        program, found = self._program, {}
        owner = getattr(program.fn, "__self__", None)
        attributes = {} if isinstance(owner, nn.Module) else getattr(owner, "__dict__", {})
        for variable, thing in variables.items():
            meant = next((scope[variable] for scope in self._scopes if variable in scope), thing)
            is_taken = isinstance(meant, nn.Module) and unwrapped(meant) is not unwrapped(thing)
            is_attribute = variable in attributes or (thing is program.fn and bool(attributes))
            if not (is_taken or is_attribute or program.is_taped):
                continue
            if path := self._path(thing, variable):
                found[variable] = Spelling(path)
            elif is_taken:  # A NameError is better than a repair of the wrong module.
                found[variable] = Spelling(f"captured_{variable}")
        return found

    def _spelling(self, thing: Any, variable: str) -> Spelling | None:
        for other, spelling in self._program.names.spelled:
            if unwrapped(plain_callable(other)) is unwrapped(thing):
                return spelling
        path = self._path(thing, variable)
        return Spelling(path) if path else None

    def _path(self, thing: Any, variable: str) -> str | None:
        if thing is None:
            return None
        for scope in self._scopes:
            if path := _shortest_path(scope, unwrapped(thing), variable):
                return path
        if isinstance(thing, types.MethodType) and (owner := self._path(thing.__self__, variable)):
            return f"{owner}.{thing.__name__}"
        return None


def _scopes(is_taped: bool) -> list[Scope]:
    """The likeliest first. Code for a recorded loop is pasted where the model is made, which is outside that loop."""
    users = [frame for frame in frames.outward(sys._getframe()) if frames.owner(frame.f_code.co_filename) == "user"]
    scopes = [{**frame.f_globals, **frame.f_locals} for frame in (reversed(users) if is_taped else users[:1])]
    ipython = sys.modules.get("IPython")
    notebook = dict(getattr(ipython and ipython.get_ipython(), "user_ns", {}))
    return [notebook, dict(command.script_variables()), *scopes]


def _shortest_path(scope: Scope, wanted: Any, variable: str) -> str | None:
    """As "trainer.nets['student']". It reads only stored attributes, so none of the user's code runs."""
    names = [name for name in scope if name.isidentifier() and name[0] != "_" and name not in TAKEN_NAMES]
    names.sort(key=lambda name: name != variable)
    queue, seen = deque((name, scope[name]) for name in names), set[int]()
    while queue and len(seen) < _MOST_OBJECTS:
        path, thing = queue.popleft()
        if unwrapped(thing) is wanted:
            return path
        if id(thing) not in seen:
            seen.add(id(thing))
            queue.extend((path + step, part) for step, part in _parts(thing))
    return None


def _parts(thing: Any) -> Iterator[tuple[str, Any]]:
    kind = type(thing)
    if kind in (list, tuple) and len(thing) <= _MOST_ITEMS:
        yield from ((f"[{index}]", item) for index, item in enumerate(thing))
    elif kind is dict and len(thing) <= _MOST_ITEMS:
        yield from ((f"[{key!r}]", item) for key, item in thing.items() if type(key) in (str, int))
    elif not issubclass(kind, (type, types.ModuleType, types.FunctionType)) and kind.__dictoffset__:
        if kind.__module__.startswith("ampexplore."):
            return
        stored = object.__getattribute__(thing, "__dict__")
        for name, part in stored.items():
            if isinstance(name, str) and name.isidentifier() and name[0] != "_" and name not in MODULE_PLUMBING:
                yield f".{name}", part
        if issubclass(kind, nn.Module):
            for name, child in own_children(thing).items():
                yield f".{name}" if name.isidentifier() else f".get_submodule({name!r})", child
