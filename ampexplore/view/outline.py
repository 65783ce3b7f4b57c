"""A stage as the viewer lists it: its passes, each with one row per call."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from ..analysis.compute import forward_call
from ..model.graph import GRADIENT_STORE, Call, Node, Stage, Value, position
from ..model.recording import Recording
from .edges import edges_of
from .folding import nest, open_some
from .rows import Row, call_row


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
        edges = edges_of(recording, sorted((node for nodes in calls for node in nodes), key=position))
        leaves = [call_row(recording, nodes, edges) for nodes in calls]
        _name_late_casts(recording, leaves)
        rows = nest(leaves, many_graphs)
        open_some(rows)
        result.append(Pass(name, rows, _inputs(recording, calls, name)))
    return result


def _merged_calls(recording: Recording, stage: Stage) -> list[list[Node]]:
    """The nodes of each row. The steps of one derivative are one row, with the casts and stores of its gradients."""
    merged: list[list[Node]] = []
    derivatives: dict[Call, list[Node]] = {}
    previous = None
    for call, nodes in stage.calls():
        if nodes[0].kind == "placeholder":
            continue
        key = forward_call(recording, nodes[0]) or (previous if call.name == GRADIENT_STORE else None)
        if key in derivatives and (key is previous or _only_finishes(nodes, derivatives[key])):
            derivatives[key] += nodes
        else:
            merged.append(list(nodes))
            if key:
                derivatives[key] = merged[-1]
        previous = key
    return merged


def _only_finishes(later: list[Node], earlier: list[Node]) -> bool:
    """Whether these nodes only cast what the earlier ones made. The engine may have added up gradients in between."""
    known = {node.id for node in (*earlier, *later)}
    return all(node.kind in ("cast", "view") and known.issuperset(node.reads) for node in later)


def _name_late_casts(recording: Recording, rows: list[Row]) -> None:
    """A weight that several calls share has its gradients added up first, so their cast is a row of its own."""
    seen: set[Call] = set()
    for row in rows:
        if forward := forward_call(recording, row.nodes[0]):
            if forward in seen and row.main and row.main.kind == "cast":
                row.label = "cast of a gradient"
            seen.add(forward)


def _inputs(recording: Recording, calls: list[list[Node]], name: str) -> dict[Value, Node]:
    role = {"forward": "input", "backward": "gradient"}.get(name)
    found: dict[Value, Node] = {}
    for node in (node for nodes in calls for node in nodes):
        for value in node.inputs:
            if value.role == role and (not value.producer or recording.by_id[value.producer].kind == "placeholder"):
                found.setdefault(value, node)
    return found
