"""Finds the calls that can share one tree, so that a loop is decomposed once."""

from __future__ import annotations

import re
from typing import Any

from ...analysis.call_nodes import CallNodes
from ..eager.arguments import Arguments

_NUMBER = re.compile(r"(?<![\w.])-?\d[\d.]*(e[-+]?\d+)?")


def examples(calls: list[CallNodes], arguments: Arguments) -> dict[CallNodes, tuple[CallNodes, bool]]:
    """For each call, the first that ran the same ops in the same dtypes, and whether its numbers were the same too.

    The numbers are sizes, strides, indices and scalars.
    """
    equal: dict[Any, tuple[CallNodes, bool]] = {}
    alike: dict[Any, CallNodes] = {}
    found = {}
    for call in calls:
        work, given = _work(call, arguments), _given(call, arguments)
        if (work, given) not in equal:
            example = alike.setdefault((work, _NUMBER.sub("", given)), call)
            equal[work, given] = example, example is call
        found[call] = equal[work, given]
    return found


def _work(call: CallNodes, arguments: Arguments) -> Any:
    if call.head.name:
        return call  # A compiled node's arguments are in its graph.
    return tuple(
        (
            (node.op, node.kind, node.call.name, node.call.group, node.autocast, node.listed, node.reason),
            (node.error, node.may_differ, len(node.reused), arguments.operand_of(node)),
            *(value.dtype for value in (*node.inputs, *node.outputs)),
        )
        for node in (*call.forward, *call.backward)
    )


def _given(call: CallNodes, arguments: Arguments) -> str:
    called = arguments.calls.get(call.head.call)
    nodes = (*call.forward, *call.backward)
    return repr((called and called[1:], [(arguments.outline_of(n), [v.shape for v in n.inputs]) for n in nodes]))
