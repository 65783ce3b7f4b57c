"""Tells whether the code of a step may do something that no `Rewind` takes back, such as writing a log."""

from __future__ import annotations

import io
import itertools
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from ..runtime.internals import frames
from ..runtime.internals.modules import hooks_of_all_modules, hooks_of_module, unwrapped_hook
from ..runtime.internals.tensors import gradient_hooks_of
from ..runtime.program import objects
from ..runtime.program.names import MODULE_PLUMBING
from ..runtime.program.variables import Reach

# Whatever is not known only to compute may write.
_COMPUTING = frozenset(
    "torch numpy math builtins random _random collections functools itertools operator _operator contextlib "
    "typing types enum argparse".split()
)
_WRITING_PARTS = ("torch.utils.tensorboard", "torch.serialization")
_WRITING_NAMES = frozenset("print open save savez savetxt tofile write".split())
_MOST_PARTS = 64


def possible_effect(code: list[Any], modules: list[nn.Module], weights: list[torch.Tensor]) -> str:
    """Nothing if the user's part of this code only computes, and has no hooks but torch's own."""
    hooks = hooks_of_all_modules()
    hooks += [hook for module in modules for hook in hooks_of_module(module)]
    hooks += [hook for weight in weights for hook in gradient_hooks_of(weight)]
    if any(_home(hook).partition(".")[0] not in ("torch", "ampexplore") for hook in hooks):
        return "its hooks would run once more"
    for thing in (*modules, *Reach(code).found):
        if name := next(_outlets_of(thing), ""):
            return f"its code uses `{name}`, and what that does cannot be taken back"
    return ""


def _outlets_of(thing: Any) -> Iterator[str]:
    named: Iterable[tuple[str, Any]] = ()
    if type(thing) is types.FunctionType and frames.owner(thing.__code__.co_filename) == "user":
        names = _names_in(thing.__code__)
        yield from sorted(names & _WRITING_NAMES)
        cells = zip(thing.__code__.co_freevars, thing.__closure__ or (), strict=True)
        named = [(name, cell.cell_contents) for name, cell in cells if cell != types.CellType()]
        named += [(name, thing.__globals__[name]) for name in sorted(names) if name in thing.__globals__]
    elif objects.is_written_by_user(type(thing)):
        named = [pair for pair in getattr(thing, "__dict__", {}).items() if pair[0] not in MODULE_PLUMBING]
    yield from (name for name, part in named if not _only_computes(part))


def _only_computes(thing: Any, depth: int = 2) -> bool:
    kind = type(thing)
    if issubclass(kind, io.IOBase):
        return False
    if issubclass(kind, (torch.Tensor, *objects.STATEFUL)) or _is_users(thing):
        return True  # The user's own things get their turn.
    if issubclass(kind, (*objects.CONTAINERS, tuple)):
        parts = itertools.islice(thing.values() if isinstance(thing, dict) else thing, _MOST_PARTS if depth else 0)
        return all(_only_computes(part, depth - 1) for part in parts)
    if kind in (types.MethodType, types.BuiltinMethodType) and thing.__self__ is not None:
        return _only_computes(thing.__self__, depth)
    if issubclass(kind, type) and issubclass(thing, nn.Module):
        return True
    home = _home(thing)
    return home.partition(".")[0] in _COMPUTING and not home.startswith(_WRITING_PARTS)


def _is_users(thing: Any) -> bool:
    if type(thing) is types.FunctionType:
        return frames.owner(thing.__code__.co_filename) == "user"
    if isinstance(thing, types.ModuleType):
        return isinstance(file := vars(thing).get("__file__"), str) and frames.owner(file) == "user"
    return objects.is_written_by_user(thing if isinstance(thing, type) else type(thing))


def _home(thing: Any) -> str:
    """The name of the Python module that defines it."""
    if isinstance(thing, types.ModuleType):
        return thing.__name__
    thing = unwrapped_hook(thing)
    is_code = isinstance(thing, (type, types.FunctionType, types.MethodType, types.BuiltinFunctionType))
    return str((thing if is_code else type(thing)).__module__)


def _names_in(code: types.CodeType) -> set[str]:
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return set(code.co_names).union(*inner)
