"""Finds the forward op of an autograd node, by the sequence number that the node was made with."""

from __future__ import annotations

import re
import threading
from functools import cache
from typing import Any

from ...model.graph import Node, position, position_of
from ...runtime.internals.autograd import next_sequence_number, sequence_number
from .log import Log

_NEIGHBOURS = (1, 2, 3, 4, -1, -2)


class _Counter(threading.local):
    """Each thread numbers its own autograd nodes."""

    def __init__(self, all_threads: dict[int, dict[int, Node | int]]) -> None:
        self.claimed = -1
        self.owners = all_threads.setdefault(threading.get_ident(), {})


class Sequence:
    """At every event, hands the numbers that are new since the last one to their owner."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._owners: dict[int, dict[int, Node | int]] = {}  # By thread and number.
        self._counter = _Counter(self._owners)
        self.view_used_by: dict[str, str] = {}

    def skip(self) -> None:
        self._counter.claimed = next_sequence_number()

    def claim(self, node: Node | int, ahead: int = 0) -> None:
        """An op is given by its position in the log.

        Autograd makes an op's node before the op reaches a mode, and a Function's just after its call.
        """
        counter, end = self._counter, next_sequence_number() + ahead
        if (start := counter.claimed) < end:
            counter.claimed = end
            for number in range(start if start >= 0 else end - ahead - 1, end):
                counter.owners[number] = node

    def forward_of(self, step: Any, starter: int) -> Node | None:
        """`starter` is the thread that started backward, which has usually built the graph too."""
        number, name = sequence_number(step), _plain(step.name())
        nodes = self._log.nodes()

        def owner_in(owners: dict[int, Node | int]) -> Node | None:
            found = owners.get(number)
            return nodes[found] if isinstance(found, int) else found

        owner = owner_in(self._owners.get(starter, {}))
        if len(self._owners) > 1 or owner is None:
            candidates = list(filter(None, [owner, *map(owner_in, list(self._owners.values()))]))
            if not candidates:
                return None
            owner = next((node for node in candidates if _plain(node.short_op) == name), candidates[0])
        if owner.kind in ("group", "opaque") or _plain(owner.short_op) == name or not owner.id:
            return owner
        if name == "asstrided":
            # A view whose memory was written gets a new autograd node at its next use.
            view = self.view_used_by.get(owner.id)
            return nodes[position_of(view)] if view else None
        # An op that saves a copy of its operand lets the copy claim its number, and an
        # in-place write to a view makes its CopySlices after it has run.
        index = position(owner)
        nearby = [nodes[index + i] for i in (0, *_NEIGHBOURS) if 0 <= index + i < len(nodes)]
        for node in nearby:
            fits = node.short_op.endswith("_") if name == "copyslices" else _plain(node.short_op) == name
            if fits and node.call is owner.call:
                return node
        return owner


@cache
def _plain(name: str) -> str:
    """ "torch::autograd::MulBackward0" and "mul_" are both "mul"."""
    return re.sub(r"Backward\d*$|_", "", name.rpartition("::")[2]).lower()
