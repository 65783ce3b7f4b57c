"""Gathers the nodes that make up each call, forward and backward, for its decomposition."""

from __future__ import annotations

from dataclasses import dataclass, field

from ..model.graph import Node, Scope
from ..model.recording import Recording


@dataclass(slots=True, eq=False)
class CallNodes:
    """A call's nodes. For a custom Function or op, `boundary` is the last of `forward`."""

    forward: list[Node]
    backward: list[Node] = field(default_factory=list)
    boundary: Node | None = None
    parent: CallNodes | None = None

    @property
    def head(self) -> Node:
        return self.boundary or self.forward[0]


class CallIndex:
    """`all` are the calls of the eager stage, in order."""

    def __init__(self, recording: Recording) -> None:
        self.all: list[CallNodes] = []
        self._by_id = recording.by_id
        self._of: dict[str, CallNodes] = {}
        nodes = recording.stages["eager"].nodes if "eager" in recording.stages else []
        for index, node in enumerate(nodes):
            call: CallNodes | None = self._of.get(node.forward_id or "") if node.call.phase == "backward" else None
            if call:
                self._of[node.id] = call
                while call:
                    call.backward.append(node)
                    call = call.parent
            elif is_boundary(node):
                self._enclose(nodes, index)
            elif self.all and self.all[-1].head.call is node.call:
                self.all[-1].forward.append(node)
                self._of[node.id] = self.all[-1]
            else:
                self._add(CallNodes([node]))

    def of(self, node: Node) -> CallNodes:
        """The forward call in eager that a node of any stage leads to. Without one, the node stands alone."""
        pending, seen = [node], set()
        for candidate in pending:
            if candidate.id in self._of:
                return self._of[candidate.id]
            seen.add(candidate.id)
            links = (candidate.eager_id, candidate.forward_id, candidate.source_id)
            pending += [self._by_id[link] for link in links if link and link not in seen]
        return CallNodes([node])

    def _add(self, call: CallNodes) -> None:
        self.all.append(call)
        self._of[call.head.id] = call

    def _enclose(self, nodes: list[Node], end: int) -> None:
        boundary = nodes[end]
        start = inside = _start_of(boundary, nodes, end)
        while start and nodes[start - 1].listed == boundary.op and nodes[start - 1].kind == "cast":
            start -= 1
        call = CallNodes(nodes[start : end + 1], boundary=boundary)
        for node in nodes[start:end]:
            if (inner := self._of[node.id]).parent is None:
                inner.parent = call
        self._of.update((cast.id, call) for cast in nodes[start:inside])  # Its own autocast rule made these.
        self._add(call)


def is_boundary(node: Node) -> bool:
    scope = node.call.scope
    return node.kind in ("group", "opaque") and scope is not None and scope.kind == "function"


def enclosing(node: Node) -> list[Scope]:
    """The scopes around a node, without the one that it is the boundary of."""
    scopes = node.call.scope.lineage() if node.call.scope else []
    return scopes[:-1] if is_boundary(node) else scopes


def outside_in(nodes: list[Node]) -> list[Node]:
    """A boundary is recorded after the ops within it, and reads better before them."""
    ordered: list[Node] = []
    for node in nodes:
        ordered.insert(_start_of(node, ordered, len(ordered)) if is_boundary(node) else len(ordered), node)
    return ordered


def _start_of(boundary: Node, nodes: list[Node], end: int) -> int:
    while end and boundary.call.scope in enclosing(nodes[end - 1]):
        end -= 1
    return end
