"""Notes the form of each call's and op's arguments while the eager stage runs."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any

import torch

from ...model.decomposition import Decompositions
from ...model.graph import Call, Node
from ...model.recording import Recording
from ..compat import find_op
from ..eager.witness import Listener, Witness
from ..ops import Args, Kwargs, Op
from .specs import Invocation, TensorSpec, invocation

if TYPE_CHECKING:
    from ..eager.calls import Pending
    from ..eager.recorder import Recorder
    from ..run import Run

_STRIDED = torch.strided
_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
_NUMBERS = (type(None), int, float, bool, complex)
_HOLDERS = ("Tensor", "Generator", "Storage", "Any", "__torch__")


@dataclass(slots=True)
class Notes:
    """The arguments of calls and ops. `operands` names the argument that each of autocast's casts is for.

    Most ops are only `outlined`, which takes a third of the time: their arguments with each tensor's
    strides in its place. The node has the rest.
    """

    calls: dict[Call, Invocation | None] = field(default_factory=dict)
    ops: dict[Node, Invocation | None] = field(default_factory=dict)
    outlined: dict[Node, tuple[Op, Args, Kwargs]] = field(default_factory=dict)
    operands: dict[Node, str] = field(default_factory=dict)

    def of(self, node: Node) -> Invocation | None:
        if node not in self.outlined:
            return self.ops.get(node)
        op, outline, kwargs = self.outlined[node]
        args, values = list(outline), iter(node.inputs)
        for slot in _holders(op.overload):
            if slot < len(args) and isinstance(strides := args[slot], tuple):
                value = next(values)
                if value.numel is None:
                    return None
                shape: Any = value.shape
                args[slot] = TensorSpec(getattr(torch, value.dtype), shape, strides, torch.device(value.device), False)
        return Invocation(op.overload, args, kwargs)


# Notes refer to torch's objects, so they stay beside a recording and are not saved with it.
_NOTES: weakref.WeakKeyDictionary[Decompositions, Notes] = weakref.WeakKeyDictionary()


def notes_of(recording: Recording) -> Notes:
    return _NOTES[recording.decompositions]


class ArgumentWitness(Witness):
    def __init__(self, run: Run, recorder: Recorder, recording: Recording) -> None:
        super().__init__(run, recorder, recording)
        self._notes = _NOTES[recording.decompositions] = Notes()
        recording.decompositions.noted = True

    def listener(self, op: Op) -> Listener:
        notes, outlined, calls = self._notes, self._notes.outlined, self.recorder.calls
        holders, names = _holders(op.overload), [slot.name for slot in op.overload._schema.arguments]

        def note(node: Node, args: Args, kwargs: Kwargs, result: Any) -> None:
            outline = list(args)
            for slot in holders:
                is_positional = slot < len(outline)
                item: Any = outline[slot] if is_positional else kwargs.get(names[slot])
                if is_positional and type(item) in _PLAIN_TENSORS and item.layout is _STRIDED and not item.is_nested:
                    outline[slot] = item.stride()
                elif not isinstance(item, _NUMBERS):
                    notes.ops[node] = invocation(op.overload, args, kwargs)
                    return
            outlined[node] = op, tuple(outline), kwargs

        def note_unary(node: Node, args: Args, kwargs: Kwargs, result: Any) -> None:
            if node.inputs and node.inputs[0].nonfinite is not None:  # Only dense tensors are measured.
                outlined[node] = op, (args[0].stride(), *args[1:]), kwargs
            else:
                note(node, args, kwargs, result)

        note_op = note_unary if op.is_unary and holders == (0,) else note

        def note_cast(node: Node, args: Args, kwargs: Kwargs, result: Any) -> None:
            note_op(node, args, kwargs, result)
            if node.reason == "autocast" and (pending := calls.thread.pending):
                notes.operands[node] = _operand_name(node, args[0], pending.args, pending.kwargs)

        return note_cast if op.kind == "cast" else note_op

    def on_call(self, node: Node, pending: Pending) -> None:
        self._notes.calls[node.call] = invocation(pending.func, pending.args, pending.kwargs)

    def on_operator(self, node: Node, op: Op, args: Args, kwargs: Kwargs) -> None:
        self._notes.ops[node] = invocation(op.overload, args, kwargs)


@lru_cache(maxsize=4096)
def _holders(overload: Any) -> tuple[int, ...]:
    """The positions of the arguments that may be more than plain values."""
    slots = enumerate(overload._schema.arguments)
    return tuple(index for index, slot in slots if any(word in str(slot.type) for word in _HOLDERS))


def _operand_name(cast: Node, tensor: Any, args: Args, kwargs: Kwargs) -> str:
    """The listed op's schema names the arguments of a call that is that op."""
    for name, item in kwargs.items():
        if item is tensor:
            return name
    positions = [index for index, item in enumerate(args) if item is tensor]
    if len(positions) != 1 or not cast.listed:
        return ""
    return _slot_name(cast.listed, cast.call.name, positions[0])


@cache
def _slot_name(listed: str, call: str, position: int) -> str:
    slots = find_op(listed.replace(".", "::", 1))._schema.arguments
    if call.endswith(listed.split(".")[1]) and position < len(slots):
        return "input" if slots[position].name == "self" else str(slots[position].name)
    return f"operand {position + 1}"
