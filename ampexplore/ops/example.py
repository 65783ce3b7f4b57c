"""An example of an op's arguments: its tensors by name, and the same call with other tensors in their place."""

from __future__ import annotations

import keyword
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import nn

from ..model.dtypes import name_of
from ..runtime.internals.ops import Args, Kwargs
from ..runtime.internals.structures import map_tensors, named_leaves, named_tensors
from ..runtime.stats.distance import plain
from .guards import same_bits

Tensors = dict[str, torch.Tensor]
Modules = list[tuple[str, nn.Module]]  # Each with the variable that holds it.

_CASTABLE = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# The code that builds and reproduces a condition has these names for itself.
_TAKEN = frozenset(
    "torch op reference g dy out expected got wanted before fake step loss change wide copy said real".split()
)
_LEAST_SIZE_ARGUMENT = 4  # A smaller whole number is more likely an axis than a size.


class Holder(NamedTuple):
    """A module that holds a tensor in this `attribute`. `code` is how a script reads it, as "op.norm.weight"."""

    module: nn.Module
    attribute: str
    code: str
    is_of_reference: bool = False


@dataclass(eq=False)
class Operand:
    """A tensor that the op is given, or that a module of its holds.

    - `name`: a Python variable for it. `path`: how its author writes it, such as "batch['x']" or "norm.weight".
    - `places`: the modules that hold it.
    """

    name: str
    path: str
    tensor: torch.Tensor
    places: list[Holder] = field(default_factory=list)

    @property
    def is_plain(self) -> bool:
        """Whether it is dense and of no subclass, so that it can be laid out and filled in other ways."""
        tensor = self.tensor
        is_dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
        return is_dense and not self.is_subclass

    @property
    def is_subclass(self) -> bool:
        return type(self.tensor) not in (torch.Tensor, nn.Parameter)

    @cached_property
    def is_discrete(self) -> bool:
        """Whether it holds whole numbers and is not trained, as labels, positions and masks in a float dtype do."""
        tensor = self.tensor
        return self.is_plain and self.is_float and not tensor.requires_grad and torch.equal(tensor, tensor.round())

    @property
    def is_float(self) -> bool:
        """Whether it has 16 bits or more, and so can take another such dtype."""
        return self.tensor.dtype in _CASTABLE and not self.is_subclass

    @cached_property
    def is_constant(self) -> bool:
        elements = plain(self.tensor).flatten()
        return len(elements) > 1 and same_bits(elements[1:], elements[:-1])

    @property
    def is_buffer(self) -> bool:
        return bool(self.places) and not isinstance(self.tensor, nn.Parameter)

    @property
    def can_vary(self) -> bool:
        return self.is_plain and self.tensor.numel() > 0 and not self.is_buffer


class Example:
    """`operands` are by name. Those of the reference's modules that have a twin in the op's share that twin's name.

    `unlike` lists the weights that both have under one name, with different values.
    `stateful` are the modules, and the arguments that are objects, such as caches.
    """

    def __init__(self, arguments: dict[str, Any], args: Args, kwargs: Kwargs, ours: Modules, theirs: Modules) -> None:
        self.args, self.kwargs, self.arguments = args, kwargs, arguments
        self.operands: dict[str, Operand] = {}
        self.unlike: list[str] = []
        holders = {id(module): name for name, module in reversed([*ours, *theirs]) if module.state_dict()}
        objects = (leaf for _, leaf in named_leaves((args, kwargs)) if not isinstance(leaf, torch.Tensor))
        self.stateful = [
            *(module for _, module in (*ours, *theirs)),
            *(one for one in objects if hasattr(one, "__dict__")),
        ]
        self.module_variables = list(reversed(holders.values()))
        self._by_id: dict[int, Operand] = {}
        for argument, given in self.arguments.items():
            for path, tensor in named_tensors(given, argument):
                self._add(path, tensor)
        self._ops_own: list[Operand] = []
        for path, tensor, place in _held_by(ours):
            operand = self._add(path, tensor)
            operand.places.append(place)
            self._ops_own.append(operand)
        self.of_op = list(self.operands.values())
        self._paired: set[Operand] = set()
        for path, tensor, place in _held_by(theirs):
            operand = self._by_id.get(id(tensor)) or self._twin_of(path, tensor) or self._add(path, tensor)
            self._by_id[id(tensor)] = operand
            self._paired.add(operand)
            if all(place[:2] != other[:2] for other in operand.places):
                operand.places.append(place._replace(is_of_reference=True))

    def _add(self, path: str, tensor: torch.Tensor) -> Operand:
        if id(tensor) not in self._by_id:
            name = re.sub(r"\W+", "_", path).strip("_")
            if not name.isidentifier():
                name = f"layer_{name}"
            while name in self.operands or name in _TAKEN or keyword.iskeyword(name):
                name += "_"
            self.operands[name] = self._by_id[id(tensor)] = Operand(name, path, tensor)
        return self._by_id[id(tensor)]

    def _twin_of(self, path: str, tensor: torch.Tensor) -> Operand | None:
        """The op's weight that has the same values, and if there are several, the same name."""
        free = [one for one in self._ops_own if one not in self._paired and one.tensor.shape == tensor.shape]
        free.sort(key=lambda operand: operand.path != path)
        for operand in free:
            if operand.is_plain and torch.equal(operand.tensor, tensor.to(operand.tensor)):
                return operand
        if free and free[0].path == path:
            self.unlike.append(path)
        return None

    def is_shared(self, operand: Operand) -> bool:
        """Whether the reference is known to read it too, so that both can be given other values of it."""
        return operand in self.of_op and (operand not in self._ops_own or operand in self._paired)

    def share_all(self) -> None:
        """For an op that is its own reference."""
        self._paired.update(self._ops_own)

    @property
    def floats(self) -> list[Operand]:
        return [operand for operand in self.operands.values() if operand.is_float]

    @property
    def varying(self) -> list[Operand]:
        """The operands that may be given other values."""
        return [operand for operand in self.of_op if operand.can_vary and self.is_shared(operand)]

    @property
    def dtype(self) -> str | None:
        """The narrowest float dtype among the op's operands. Wider ones, such as scales, are taken to be meant so."""
        dtypes = [operand.tensor.dtype for operand in self.of_op if operand.is_float]
        return name_of(min(dtypes, key=lambda dtype: dtype.itemsize)) if dtypes else None

    @property
    def activations(self) -> list[Operand]:
        """The first float argument, and those that have its rank and its leading size. The other floats are weights."""
        given = [one for one in self.of_op if one.is_float and not one.places]
        given = [one for one in given if not isinstance(one.tensor, nn.Parameter)]
        if not given:
            return []
        first = given[0].tensor
        return [one for one in given if one.tensor.dim() == first.dim() and one.tensor.shape[:1] == first.shape[:1]]

    def call_with(self, tensors: Tensors, numbers: Mapping[int, int]) -> tuple[Args, Kwargs]:
        """The arguments with these tensors, and with each size that is a key of `numbers` replaced."""

        def replaced(tensor: torch.Tensor) -> torch.Tensor:
            return tensors[self._by_id[id(tensor)].name]

        args, kwargs = map_tensors(replaced, (self.args, self.kwargs), objects=0)
        return tuple(renumbered(arg, numbers) for arg in args), {k: renumbered(v, numbers) for k, v in kwargs.items()}

    def name_of(self, tensor: torch.Tensor) -> str:
        return self._by_id[id(tensor)].name

    def has_size_argument(self, size: int) -> bool:
        return any(renumbered(given, {size: size + 1}) is not given for given in self.arguments.values())

    @contextmanager
    def held(self, tensors: Tensors) -> Iterator[None]:
        """Within the block, the modules hold these tensors in place of their own."""
        with ExitStack() as stack:
            for name, operand in self.operands.items():
                for module, attribute, *_ in operand.places:
                    stack.callback(setattr, module, attribute, getattr(module, attribute))
                    setattr(module, attribute, tensors[name])
            yield


def renumbered(argument: Any, numbers: Mapping[int, int]) -> Any:
    """An argument with its sizes replaced, if it is a size or a shape. Otherwise it is the same object."""
    if type(argument) is int and argument >= _LEAST_SIZE_ARGUMENT:
        return numbers.get(argument, argument)
    is_shape = type(argument) in (tuple, list, torch.Size) and all(type(item) is int for item in argument)
    if is_shape and any(renumbered(item, numbers) != item for item in argument):
        return type(argument)([renumbered(item, numbers) for item in argument])
    return argument


def _held_by(roots: Modules) -> Iterator[tuple[str, torch.Tensor, Holder]]:
    seen: set[nn.Module] = set()
    for variable, root in roots:
        for prefix, module in root.named_modules(memo=seen):
            is_dotted = all(part.isidentifier() for part in prefix.split("."))
            owner = f"{variable}.{prefix}" if is_dotted else f"{variable}.get_submodule({prefix!r})"
            parameters = module.named_parameters(recurse=False, remove_duplicate=False)
            for attribute, tensor in (*parameters, *module.named_buffers(recurse=False, remove_duplicate=False)):
                holder = Holder(module, attribute, f"{owner if prefix else variable}.{attribute}")
                yield f"{prefix}.{attribute}".lstrip("."), tensor, holder
