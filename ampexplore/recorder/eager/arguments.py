"""The form of each call's and op's arguments, from which they can be decomposed later."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch

from ...model.decomposition import Decompositions
from ...model.graph import Call, Node
from ...model.recording import Recording
from ...runtime.internals.dispatcher import find_op
from ...runtime.internals.ops import Args, Kwargs, Op, schema_of
from .log import Log
from .specs import Invocation, TensorSpec, invocation

_STRIDED = torch.strided
_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
_NUMBERS = frozenset([type(None), int, float, bool, complex])


def outline(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """An op's `args` with each tensor's strides in its place, and its `kwargs`. Its node has the rest.

    Where that would keep a tensor alive, as for a list of them, it gives the full `Invocation` as a third item.
    """
    items = list(args)
    for slot, name in op.holders:
        if slot < len(items):
            item = items[slot]
            if type(item) in _PLAIN_TENSORS and item.layout is _STRIDED and not item.is_nested:
                items[slot] = item.stride()
                continue
        else:
            item = kwargs.get(name)
        if type(item) not in _NUMBERS:
            numbers = {name: item for name, item in kwargs.items() if type(item) in _NUMBERS}
            items = [item if type(item) in _NUMBERS else None for item in args]
            return items, numbers, invocation(op.overload, args, kwargs)
    return items, kwargs


class Arguments:
    """`calls` has the arguments of the user's calls, and `operators` those of `torch.library` ops."""

    def __init__(self) -> None:
        self.calls: dict[Call, Invocation | None] = {}
        self.operators: dict[Node, Invocation | None] = {}
        self._outlines: dict[Node, tuple[Op, Any]] = {}
        self._operands: dict[Any, int | str] = {}  # By the position of a cast, and after the run by its node.

    def note_operand(self, cast: int, tensor: torch.Tensor, args: Args, kwargs: Kwargs) -> None:
        """Remember which argument of a call one of autocast's casts is for."""
        places: list[Any] = [name for name, item in kwargs.items() if item is tensor][:1]
        places = places or [index for index, item in enumerate(args) if item is tensor]
        if len(places) == 1:
            self._operands[cast] = places[0]

    def take_from(self, log: Log) -> None:
        nodes = log.nodes()
        self._operands = {nodes[at]: place for at, place in self._operands.items()}
        self._outlines = {
            node: (entry[0], entry[-1])
            for node, entry in zip(nodes, log.entries, strict=True)
            if isinstance(entry, tuple) and entry[-1]
        }

    def scalars(self) -> Iterator[tuple[Node, dict[str, float]]]:
        """The Python numbers among each op's arguments, by name."""
        for node, (op, (args, kwargs, *_)) in self._outlines.items():
            numbers = {}
            for slot, name in op.number_slots:
                given = args[slot] if slot < len(args) else kwargs and kwargs.get(name)
                if type(given) is float or type(given) is int:
                    numbers[name] = float(given)
            if numbers:
                yield node, numbers

    def outline_of(self, node: Node) -> Any:
        """Enough to tell two ops' arguments apart, but for the dtypes and shapes that their nodes have."""
        return self._outlines[node][1] if node in self._outlines else self.operators.get(node)

    def of(self, node: Node) -> Invocation | None:
        if node not in self._outlines:
            return self.operators.get(node)
        op, (outlined, kwargs, *in_full) = self._outlines[node]
        if in_full:
            return in_full[0]
        args, values = list(outlined), iter(node.inputs)
        for slot, _ in op.holders:
            if slot < len(args) and isinstance(strides := args[slot], tuple):
                value = next(values)
                if value.numel is None:
                    return None
                shape: Any = value.shape
                args[slot] = TensorSpec(getattr(torch, value.dtype), shape, strides, torch.device(value.device), False)
        return Invocation(op.overload, args, kwargs or {})

    def operand_of(self, cast: Node) -> str:
        """The listed op's schema names the arguments of a call that is that op."""
        place = self._operands.get(cast, "")
        if isinstance(place, str):
            return place
        return _slot_name(cast.listed, cast.call.name, place) if cast.listed else ""


# They refer to torch's objects, so they stay beside a recording and are not saved with it.
_ARGUMENTS: weakref.WeakKeyDictionary[Decompositions, Arguments] = weakref.WeakKeyDictionary()


def keep_beside(recording: Recording, arguments: Arguments) -> None:
    _ARGUMENTS[recording.decompositions] = arguments
    recording.decompositions.noted = True


def arguments_of(recording: Recording) -> Arguments:
    return _ARGUMENTS[recording.decompositions]


@cache
def _slot_name(listed: str, call: str, position: int) -> str:
    slots = schema_of(find_op(listed.replace(".", "::", 1))).arguments
    if call.endswith(listed.split(".")[1]) and position < len(slots):
        return "input" if slots[position].name == "self" else str(slots[position].name)
    return f"operand {position + 1}"
