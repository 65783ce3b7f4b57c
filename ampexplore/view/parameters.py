"""Tells which parameter each call of an optimizer's step is for."""

from __future__ import annotations

from itertools import pairwise

from ..model.graph import Node, Value
from ..model.recording import Recording


def parameters_of(recording: Recording, nodes: list[Node]) -> list[str]:
    """The names of the parameters that a call reads or writes."""
    stored = (_before_writes(recording, value) for node in nodes for value in node.inputs)
    return list(dict.fromkeys(value.name for value in stored if value.role == "parameter"))


def _before_writes(recording: Recording, value: Value) -> Value:
    """The tensor that this one is a view or a later state of."""
    while value.producer and not value.name:
        node = recording.by_id[value.producer]
        if node.kind != "view" and not node.short_op.endswith("_"):
            break
        if node.kind == "view" or len(node.outputs) == 1:
            index = 0
        elif value in node.outputs:
            index = node.outputs.index(value)
        else:
            break  # It shares memory with one of the tensors that were written, and we cannot tell which.
        if index >= len(node.inputs):
            break
        value = node.inputs[index]
    return value


def owners(calls: list[list[Node]], touched: list[list[str]]) -> list[str] | None:
    """For each call, the parameter whose update it is a part of, or "". None unless the step takes them one by one.

    `touched` are the parameters of each call. A call on a parameter's state alone goes with the call that made its
    operand, or else with the next one that touches a parameter.
    """
    if not any(touched) or any(len(names) > 1 for names in touched):
        return None
    found = [""] * len(calls)
    made_for: dict[str, str] = {}
    for index in range(_length_of_preamble(touched), len(calls)):
        sources = {made_for[read] for node in calls[index] for read in node.reads if read in made_for}
        candidates = {*touched[index], *sources}
        if len(candidates) > 1:
            return None  # The updates depend on each other, as with a norm over all parameters.
        later = (touched[at][0] for at in range(index, len(calls)) if touched[at])
        found[index] = candidates.pop() if candidates else next(later, "")
        if found[index]:
            made_for.update((node.id, found[index]) for node in calls[index])
    return found


def _length_of_preamble(touched: list[list[str]]) -> int:
    """How many calls come before the loop, as a scaler's check does. The second parameter shows how a turn begins."""
    places = [index for index, names in enumerate(touched) if names]
    first = places[0]
    for before, index in pairwise(places):
        if touched[index] != touched[first]:
            return max(0, first - (index - before - 1))
    return 0
