"""The flat log of the ops that have run, and the nodes that are built from it."""

from __future__ import annotations

from typing import Any

from ...model.graph import Call, Node, Reason, Value
from ...runtime.internals.ops import Op

# The op, its call, inputs and outputs, the dtype of the region, the listed op around it and its list, the id of its
# forward node, who asked for it if it is a cast, and its arguments (see `arguments.py`).
Entry = tuple[Op, Call, list[Value], list[Value], str | None, tuple[str, str] | None, str | None, Reason | None, Any]


class Log:
    """An op only appends a tuple to `entries`. Between two of torch's kernels, Python runs from cold
    caches, so nodes are built in one loop, when they are first asked for: mostly after the run.

    What is no plain op, such as the boundary of a custom Function, is entered as a finished Node.
    """

    def __init__(self) -> None:
        self.entries: list[Entry | Node] = []
        self._nodes: list[Node] = []

    def __len__(self) -> int:
        return len(self.entries)

    def add(self, node: Node) -> None:
        node.id = f"e{len(self.entries)}"
        self.entries.append(node)

    def nodes(self) -> list[Node]:
        """Of all entries so far."""
        nodes, entries = self._nodes, self.entries
        for position in range(len(nodes), len(entries)):
            if isinstance(entry := entries[position], Node):
                node = entry
            else:
                op, call, inputs, outputs, autocast, listed, forward_id, reason, _ = entry
                node = Node(op.name, call, inputs, outputs, f"e{position}", kind=op.kind)
                node.autocast, node.promotes, node.forward_id, node.reason = autocast, op.promotes, forward_id, reason
                if listed:
                    node.listed, node.policy = listed
            if len(nodes) == position:  # Backward has a thread for each device.
                nodes.append(node)
        return nodes
