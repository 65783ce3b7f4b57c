"""Which forward tensor a gradient belongs to."""

from __future__ import annotations

from collections import defaultdict
from functools import cached_property

from ..model.graph import GRADIENT_SUM, Node, Stage, Value
from ..model.recording import Recording


class Gradients:
    """Only the eager stage ties each step of autograd to one forward op, so no other gets an answer."""

    def __init__(self, recording: Recording, stage: Stage) -> None:
        self._by_id, self._stage = recording.by_id, stage

    @cached_property
    def _readers(self) -> dict[Value, list[Node]]:
        readers = defaultdict(list)
        for node in (node for node in self._stage.nodes if node.call.phase == "backward"):
            for value in node.inputs:
                readers[value].append(node)
        return readers

    def owner(self, node: Node, result: Value) -> Value | None:
        """The operand of the forward op whose gradient this result is, or becomes by views and casts alone."""
        forward = self._by_id.get(node.forward_id or "")
        if forward is None or self._stage.name != "eager" or node.call.phase != "backward":
            return None
        if node.call.name == "CopySlices" or (node.call.group and node.call.site != forward.call.site):
            return None  # The first gives the gradient of a view's base, and the second is the user's own code.
        while inner := [reader for reader in self._readers[result] if reader.call is node.call]:
            if len(inner) > 1 or inner[0].kind not in ("view", "cast") or len(inner[0].outputs) != 1:
                return None
            result = inner[0].outputs[0]
        fitting = {value for value in forward.inputs if (value.dtype, value.shape) == (result.dtype, result.shape)}
        if len(fitting) > 1:
            taker = self._taker(result)
            fitting = {value for value in fitting if taker and _is_for(taker, value)}
        return fitting.pop() if len(fitting) == 1 else None

    def _taker(self, gradient: Value) -> Node | None:
        """The first op of the step that a gradient is handed to."""
        while readers := self._readers[gradient]:
            if readers[0].call.name != GRADIENT_SUM or not readers[0].outputs:
                return readers[0]
            gradient = readers[0].outputs[0]
        return None


def _is_for(taker: Node, operand: Value) -> bool:
    if operand.producer:
        return taker.forward_id == operand.producer
    return any(value.name == f"{operand.name}.grad" for value in taker.outputs)
