"""Says where the operands of an op got their dtypes."""

from __future__ import annotations

from ...model.graph import Node, Value
from ..words import listing
from .facts import Facts, floats

_FROM_BEFORE = "a tensor made before this run"
_VERBS = {"promotion": "promoted by", "explicit": "converted by"}


def operands(facts: Facts, node: Node) -> str:
    """The largest operand of each dtype, as "bfloat16 (from linear at ...) and float32 (parameter gate.weight)"."""
    largest_of: dict[str, Value] = {}
    for value in floats(node.inputs):
        largest = largest_of.setdefault(value.dtype, value)
        if (value.numel or 0) > (largest.numel or 0):
            largest_of[value.dtype] = value
    nameless = "the incoming gradient" if node.call.phase == "backward" else _FROM_BEFORE
    return listing([f"{dtype} ({dtype_source(facts, value, nameless)})" for dtype, value in largest_of.items()])


def dtype_source(facts: Facts, value: Value, nameless: str = _FROM_BEFORE) -> str:
    """Where a value got its dtype: "from linear at model.py:9, which autocast runs in bfloat16".

    It walks back through the ops that only hand that dtype on. `nameless` stands for a tensor with no name or maker.
    """
    via = ""  # Names the last op that computed on the way.
    while not value.name and (node := facts.maker(value)):
        if node.kind == "group" and (inner := _inner_result(facts, node, value.dtype)):
            value = inner
            continue
        computes = node.kind != "view"
        if computes and node.call.phase == "backward" and not node.call.group:
            return f"the gradient from {facts.at(node)}" if node.forward_id else "the incoming gradient"
        if node.kind == "cast" and node.reason == "autocast":
            return f"{via}{_named(facts, facts.recording.origin(value), nameless)}, cast by autocast"
        if computes and node.listed and node.policy != "promote":
            return f"{via}from {facts.at(node)}, which autocast runs in {value.dtype}"
        handed_on = next((operand for operand in node.inputs if operand.dtype == value.dtype), None)
        if handed_on is None or node.reason == "promotion":
            return f"{via}{_VERBS.get(node.reason or '', 'made by')} {facts.at(node)}"
        if computes and not via:
            via = f"by way of {facts.at(node)}, "
        value = handed_on
    name = _named(facts, value, nameless)
    return f"{via}from {name}" if via else name


def _inner_result(facts: Facts, group: Node, dtype: str) -> Value | None:
    """A result of that dtype among those of the ops within a custom Function or op."""
    results = (value for node_id in group.after for value in facts.by_id[node_id].outputs)
    found = next((value for value in results if value.dtype == dtype), None)
    return found if found and found.producer != group.id else None


def _named(facts: Facts, value: Value, nameless: str) -> str:
    if value.name:
        return f"{value.role} {value.name}".strip()
    maker = facts.maker(value)
    return f"the result of {facts.at(maker)}" if maker else nameless
