"""What the user calls their modules, parameters, buffers and inputs."""

from __future__ import annotations

import copy
import functools
import inspect
import types
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from ...model.graph import Role
from ...model.repair import Spelling
from ..internals.custom_ops import declared_function
from ..internals.modules import own_buffers, own_parameters
from ..internals.ops import Args, Kwargs
from ..internals.structures import all_tensors


def named_arguments(fn: Any, args: Args, kwargs: Kwargs) -> dict[str, Any]:
    """The arguments of a call under their parameters' names, as far as the signature tells."""
    if isinstance(fn, torch.library.CustomOpDef):
        fn = declared_function(fn)
    owner = getattr(fn, "__self__", None)
    is_function = isinstance(owner, type) and issubclass(owner, torch.autograd.Function)
    holder: Any = owner if is_function else fn
    try:
        target = holder.forward if is_function or isinstance(fn, nn.Module) else fn
        parameters = list(inspect.signature(target).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    if is_function and holder.setup_context is torch.autograd.Function.setup_context:
        parameters = parameters[1:]
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return {names[i] if i < len(names) else f"args[{i}]": arg for i, arg in enumerate(args)} | kwargs


def within_reach(fn: Any, depth: int = 2) -> Iterator[tuple[str, Any]]:
    """What a callable, or one that it names, refers to by name: closure, globals, attributes of `self`."""
    if isinstance(fn, functools.partial):
        yield from within_reach(fn.func, depth)
        found = named_arguments(fn.func, fn.args, fn.keywords)
    elif isinstance(fn, types.MethodType):
        is_module = isinstance(fn.__self__, nn.Module)
        found = {"self": fn.__self__} if is_module else dict(getattr(fn.__self__, "__dict__", {}))
    elif isinstance(fn, types.FunctionType):
        found = {name: fn.__globals__[name] for name in fn.__code__.co_names if name in fn.__globals__}
        for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
            try:
                found[name] = cell.cell_contents
            except ValueError:  # Not assigned yet.
                continue
    else:
        found = {} if isinstance(fn, nn.Module) else dict(getattr(fn, "__dict__", {}))
    for name, thing in found.items():
        if not isinstance(thing, (types.FunctionType, types.MethodType, functools.partial)):
            yield name, thing
        elif depth:
            yield from within_reach(thing, depth - 1)


MODULE_PLUMBING = frozenset(vars(nn.Module()))


def named_own_tensors(module: nn.Module) -> list[tuple[str, torch.Tensor]]:
    """A module's parameters, buffers and plain tensor attributes, without its children's."""
    attributes = vars(module)
    plain = [(name, attributes[name]) for name in sorted(attributes.keys() - MODULE_PLUMBING)]
    parts = (*own_parameters(module).items(), *own_buffers(module).items(), *plain)
    return [(name, part) for name, part in parts if isinstance(part, torch.Tensor)]


class _ByIdentity:
    """A weak mapping. Torch's `WeakIdKeyDictionary` would do, at ten times the cost."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Any], Any]] = {}

    def get(self, key: Any, default: Any = None) -> Any:
        entry = self._entries.get(id(key))
        return entry[1] if entry and entry[0]() is key else default

    def setdefault(self, key: Any, value: Any) -> None:
        if self.get(key) is None:
            self._entries[id(key)] = weakref.ref(key), value

    def items(self) -> list[tuple[Any, Any]]:
        return [(key, value) for ref, value in self._entries.values() if (key := ref()) is not None]


class Names:
    """Paths as in `named_modules()`.

    The main module's paths have no prefix. Where the code runs several unrelated modules, the
    others are prefixed with their variable's name, or else their class.
    `spelled` is how a magic's expression writes the callables that it names or makes.
    """

    def __init__(self, fn: Any, args: Args, kwargs: Kwargs) -> None:
        self.arguments = named_arguments(fn, args, kwargs)
        self._fn = fn
        named = (pair for pair in within_reach(fn) if isinstance(pair[1], (nn.Module, torch.Tensor)))
        self.reachable = [*self.arguments.items(), *named]
        main = fn if isinstance(fn, nn.Module) else getattr(fn, "__self__", None)
        self._main = main if isinstance(main, nn.Module) else None
        self.spelled: list[tuple[Any, Spelling]] = []
        self._paths = _ByIdentity()
        self._tensors = _ByIdentity()
        self._first_buffers = _ByIdentity()  # The code may put others in their place before they are named.
        for part in (part for module in self.modules() for part in module.modules() if own_buffers(part)):
            buffers = part.named_buffers(recurse=False)
            self._first_buffers.setdefault(part, [(name, weakref.ref(buffer)) for name, buffer in buffers])

    def with_arguments(self, fn: Any, args: Args, kwargs: Kwargs) -> Names:
        """For another batch of the same code. Modules keep their paths."""
        names = copy.copy(self)
        names.arguments = named_arguments(fn, args, kwargs)
        names.reachable = [*names.arguments.items(), *self.reachable[len(self.arguments) :]]
        return names

    def modules(self) -> list[nn.Module]:
        found = [self._main, *(thing for _, thing in self.reachable)]
        return [thing for thing in found if isinstance(thing, nn.Module)]

    def tensors(self, among: Iterable[tuple[str, Any]] | None = None) -> Iterator[tuple[str, torch.Tensor]]:
        for name, thing in self.reachable if among is None else among:
            yield from all_tensors(thing, name)

    def settle(self, called: list[nn.Module], outside: list[torch.Tensor]) -> None:
        """Name everything, given the modules that ran and the outside tensors that were read."""
        read = set(map(id, outside))
        variables = {id(thing): name for name, thing in reversed(self.reachable)}
        ran = {id(module) for module in called}
        members: dict[int, tuple[nn.Module, set[int]]] = {}
        inner: set[int] = set()
        for module in (*self.modules(), *called):
            if module is self._main or id(module) not in inner:
                members[id(module)] = module, {id(part) for part in module.modules()}
                inner |= members[id(module)][1] - {id(module)}
        roots = [
            module
            for key, (module, parts) in members.items()
            if module is self._main
            or (key not in inner and (parts & ran or any(id(tensor) in read for tensor in self._stored_in(module))))
        ]
        weighty = [root for root in roots if next(root.parameters(), None) is not None]
        main = self._main or next((group[0] for group in (weighty, roots) if len(group) == 1), None)
        taken = {name for name, _ in main.named_children()} if main is not None else set()
        for root in sorted(roots, key=lambda root: root is not main):
            prefix = "" if root is main else _unused(variables.get(id(root), type(root).__name__), taken)
            self._name_tree(root, prefix)
        for name, tensor in self.tensors():
            self._tensors.setdefault(tensor, (name, "input"))
        self._name_other_leaves(outside)

    def path(self, module: nn.Module) -> str | None:
        return self._paths.get(module)

    def named_modules(self) -> list[tuple[nn.Module, str]]:
        return self._paths.items()

    def paths_by_id(self) -> dict[int, str]:
        return {id(module): path for module, path in self._paths.items()}

    def of(self, tensor: torch.Tensor) -> tuple[str, Role]:
        return self._tensors.get(tensor, ("", ""))

    def named(self) -> list[tuple[torch.Tensor, tuple[str, Role]]]:
        return self._tensors.items()

    def stands_in_for(self, stand_in: torch.Tensor, tensor: torch.Tensor) -> None:
        self._tensors.setdefault(stand_in, next((name, "input") for name, t in self.tensors() if t is tensor))

    def _name_other_leaves(self, outside: list[torch.Tensor]) -> None:
        """Gradients are compared by name, so a weight in a list or an object needs one too."""
        left = {id(t): t for t in outside if t.requires_grad and t.is_leaf and not self._tensors.get(t)}
        if not left:
            return
        taken = {name for _, (name, _) in self.named()}
        holders = list(within_reach(self._fn))
        for module, path in self.named_modules():
            holders += [(f"{path}.{k}".lstrip("."), v) for k, v in vars(module).items() if k not in MODULE_PLUMBING]
        for name, tensor in self.tensors(holders):
            if left.pop(id(tensor), None) is not None:
                self._tensors.setdefault(tensor, (_unused(name, taken), "input"))
                if not left:
                    break
        for tensor in left.values():
            self._tensors.setdefault(tensor, (_unused("unnamed", taken), "input"))

    def _buffers_at_first(self, module: nn.Module) -> list[tuple[str, torch.Tensor]]:
        return [(name, buffer) for name, ref in self._first_buffers.get(module, ()) if (buffer := ref()) is not None]

    def _stored_in(self, root: nn.Module) -> Iterator[torch.Tensor]:
        yield from (*root.parameters(), *root.buffers())
        yield from (buffer for module in root.modules() for _, buffer in self._buffers_at_first(module))

    def _name_tree(self, root: nn.Module, prefix: str) -> None:
        for path, module in root.named_modules(prefix=prefix):
            self._paths.setdefault(module, path)
            for name, tensor in (*named_own_tensors(module), *self._buffers_at_first(module)):
                role: Role = "parameter" if name in own_parameters(module) else "buffer"
                self._tensors.setdefault(tensor, (f"{path}.{name}".lstrip("."), role))


def _unused(name: str, taken: set[str]) -> str:
    unique, count = name, 1
    while unique in taken:
        count += 1
        unique = f"{name}#{count}"
    taken.add(unique)
    return unique
