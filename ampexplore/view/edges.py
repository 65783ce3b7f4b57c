"""Where each result of a pass goes."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from ..model.graph import GRADIENT_STORE, GRADIENT_SUM, Node, Value, position
from ..model.recording import Recording


class Edge(NamedTuple):
    """A result, and the position of a node that reads it or a view of it. The least edge is the one that matters most.

    `is_final`: a gradient that is only cast, summed and stored from here on, as a weight's is.
    """

    is_final: bool
    reader: int
    dtype: str


def edges_of(recording: Recording, nodes: list[Node]) -> dict[Value, list[Edge]]:
    """The edges among the nodes of one pass. A cast that autocast reuses is a weight, and no result."""
    edges: dict[Value, list[Edge]] = defaultdict(list)
    for node in reversed(nodes):
        onward = [edge for value in node.outputs for edge in edges[value]]
        is_backward = node.call.phase == "backward"
        if is_backward and node.call.name == GRADIENT_STORE:  # DDP and FSDP go on to read what it stores.
            for value in node.outputs:
                edges[value] = [edge._replace(is_final=True) for edge in edges[value]]
            onward = []
        elif node.kind == "view" and not node.reason and node.inputs:
            edges[node.inputs[0]] += onward
            continue
        carries = node.kind == "cast" or node.call.name in (GRADIENT_STORE, GRADIENT_SUM)
        is_final = is_backward and carries and all(edge.is_final for edge in onward)
        at = position(node)
        inner = [value for other in node.after for value in recording.by_id[other].outputs[:1]]
        for value in (*node.inputs, *inner):
            if value.producer not in node.reused:
                edges[value].append(Edge(is_final, at, value.dtype))
    return edges
