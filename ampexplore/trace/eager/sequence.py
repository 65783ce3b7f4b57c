"""Finds the forward op of an autograd node, by the sequence number that the node was made with."""

from __future__ import annotations

import re
import threading
from collections import defaultdict
from functools import cache
from typing import Any

from ...model.graph import Node
from ..compat import C

_next_number = C._autograd._get_sequence_nr
_NEIGHBOURS = (1, 2, 3, 4, -1, -2)


class _Counter(threading.local):
    """Each thread numbers its own autograd nodes."""

    def __init__(self) -> None:
        self.claimed: int | None = None


class Sequence:
    """At every event, hands the numbers that are new since the last one to their owner."""

    def __init__(self, nodes: list[Node]) -> None:
        self._nodes = nodes
        self._counter = _Counter()
        self.view_used_by: dict[Node, Node] = {}
        self._owners: dict[int, dict[int, Node]] = defaultdict(dict)

    def skip(self) -> None:
        self._counter.claimed = _next_number()

    def claim(self, node: Node, ahead: int = 0) -> None:
        """Autograd makes an op's node before the op reaches a mode, and a Function's just after its call."""
        now = _next_number()
        if now == self._counter.claimed and not ahead:
            return
        start = max(now - 1, 0) if self._counter.claimed is None else self._counter.claimed
        for number in range(start, now + ahead):
            self._owners[number][threading.get_ident()] = node
        self._counter.claimed = max(start, now + ahead)

    def forward_of(self, step: Any, starter: int | None = None) -> Node | None:
        """`starter` is the thread that started backward, which has usually built the graph too."""
        owners = self._owners.get(step._sequence_nr())
        if not owners:
            return None
        name = _plain(step.name())
        owner, *others = owners.values()
        if others:
            candidates = sorted(
                owners.values(), key=lambda node: node is not owners.get(starter or threading.get_ident())
            )
            owner = next((node for node in candidates if _plain(node.short_op) == name), candidates[0])
        if owner.kind in ("group", "opaque") or _plain(owner.short_op) == name or not owner.id:
            return owner
        if name == "asstrided":
            # A view whose memory was written gets a new autograd node at its next use.
            return self.view_used_by.get(owner)
        # An op that saves a copy of its operand lets the copy claim its number, and an
        # in-place write to a view makes its CopySlices after it has run.
        index = int(owner.id[1:])
        nearby = [self._nodes[index + i] for i in (0, *_NEIGHBOURS) if 0 <= index + i < len(self._nodes)]
        for node in nearby:
            fits = node.short_op.endswith("_") if name == "copyslices" else _plain(node.short_op) == name
            if fits and node.call is owner.call:
                return node
        return owner


@cache
def _plain(name: str) -> str:
    """ "torch::autograd::MulBackward0" and "mul_" are both "mul"."""
    return re.sub(r"Backward\d*$|_", "", name.rpartition("::")[2]).lower()
