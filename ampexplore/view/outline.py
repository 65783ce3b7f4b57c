"""A stage as the viewer lists it: its passes, each with one row per call."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from ..model.graph import GRADIENT_STORE, Node, Stage, Value
from ..model.recording import Recording
from .edges import edges_of
from .folding import nest, open_some
from .rows import Row, call_row, forward_call


@dataclass(slots=True)
class Pass:
    """Forward, backward with its recomputation, or the optimizer."""

    name: str
    rows: list[Row]
    inputs: dict[Value, Node]  # With the first node that reads each.

    @property
    def tally(self) -> Counter[str]:
        return sum((row.tally for row in self.rows), Counter())


def outline(recording: Recording, stage: Stage) -> list[Pass]:
    passes: dict[str, list[list[Node]]] = {}
    for nodes in _merged_calls(recording, stage):
        phase = nodes[0].call.phase
        passes.setdefault("backward" if phase == "recompute" else phase, []).append(nodes)
    many_graphs = len({node.call.graph for node in stage.nodes}) > 1
    result = []
    for name, calls in passes.items():
        edges = edges_of(recording, [node for nodes in calls for node in nodes])
        rows = nest([call_row(recording, nodes, edges) for nodes in calls], many_graphs)
        open_some(rows)
        result.append(Pass(name, rows, _inputs(recording, calls, name)))
    return result


def _merged_calls(recording: Recording, stage: Stage) -> list[list[Node]]:
    merged: list[list[Node]] = []
    previous = None
    for call, nodes in stage.calls():
        if nodes[0].kind == "placeholder":
            continue
        key = forward_call(recording, nodes[0]) or (previous if call.name == GRADIENT_STORE else None)
        if key is not None and key is previous:
            merged[-1] += nodes
        else:
            merged.append(list(nodes))
        previous = key
    return merged


def _inputs(recording: Recording, calls: list[list[Node]], name: str) -> dict[Value, Node]:
    role = {"forward": "input", "backward": "gradient"}.get(name)
    found: dict[Value, Node] = {}
    for node in (node for nodes in calls for node in nodes):
        for value in node.inputs:
            if value.role == role and (not value.producer or recording.by_id[value.producer].kind == "placeholder"):
                found.setdefault(value, node)
    return found
