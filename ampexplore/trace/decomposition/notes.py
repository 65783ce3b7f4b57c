"""Notes the form of each call's and op's arguments while the eager stage runs."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING, Any

from ...model.decomposition import Decompositions
from ...model.graph import Call, Node
from ...model.recording import Recording
from ..compat import find_op
from ..ops import Args, Kwargs, Op
from ..witness import Listener, Witness
from .specs import Invocation, invocation

if TYPE_CHECKING:
    from ..calls import Pending
    from ..program import Run
    from ..recorder import Recorder


@dataclass(slots=True)
class Notes:
    """`operands` names the argument that each of autocast's casts is for."""

    ops: dict[Node, Invocation | None] = field(default_factory=dict)
    calls: dict[Call, Invocation | None] = field(default_factory=dict)
    operands: dict[Node, str] = field(default_factory=dict)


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
        notes, calls, overload = self._notes, self.recorder.calls, op.overload

        def note(node: Node, args: Args, kwargs: Kwargs, result: Any) -> None:
            notes.ops[node] = invocation(overload, args, kwargs)

        def note_cast(node: Node, args: Args, kwargs: Kwargs, result: Any) -> None:
            note(node, args, kwargs, result)
            if node.reason == "autocast" and (pending := calls.thread.pending):
                notes.operands[node] = _operand_name(node, args[0], pending.args, pending.kwargs)

        return note_cast if op.kind == "cast" else note

    def on_call(self, node: Node, pending: Pending) -> None:
        self._notes.calls[node.call] = invocation(pending.func, pending.args, pending.kwargs)

    def on_operator(self, node: Node, op: Op, args: Args, kwargs: Kwargs) -> None:
        self._notes.ops[node] = invocation(op.overload, args, kwargs)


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
