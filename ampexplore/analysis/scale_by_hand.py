"""Recognises the loss scale of code that multiplies its loss itself, with no GradScaler."""

from __future__ import annotations

import math
from itertools import takewhile

from ..model.graph import Node, position


def is_loss_scale(factor: float) -> bool:
    """Scalers use powers of two, which change no digit."""
    return 2 <= factor < math.inf and math.frexp(factor)[0] == 0.5


def scale_of_skipped_step(nodes: list[Node]) -> float:
    """The scale that backward starts with, if no optimizer has made an update. Otherwise 1."""
    if any(map(_is_update, nodes)):
        return 1.0
    backward = (node for node in nodes if node.call.phase == "backward")
    of_the_loss = takewhile(lambda node: all(value.numel == 1 for value in node.outputs), backward)
    for node in of_the_loss:
        if node.short_op == "mul" and node.outputs:
            factor = (node.outputs[0].high or 1.0) / (node.inputs[0].high or 1.0)
            if is_loss_scale(factor):
                return factor
    return 1.0


def guards_against_overflow(nodes: list[Node]) -> bool:
    """Whether the code looks for the inf or NaN that backward has made, and lets none into a weight."""
    first = next((node for node in nodes if node.call.phase == "backward"), None)
    if first is None:
        return False
    afterwards = [node for node in nodes[position(first) :] if node.call.phase != "backward"]
    readers = [node for node in afterwards if any(value.nonfinite for value in node.inputs)]
    spoils_a_weight = any(value.role == "parameter" for node in readers for value in node.inputs)
    return any(map(_is_test, readers)) and not spoils_a_weight


def _is_update(node: Node) -> bool:
    is_of_gradients = node.call.routine in ("clip", "unscale") or "zero_" in node.short_op
    return node.call.phase == "optimizer" and node.short_op.endswith("_") and not is_of_gradients


def _is_test(node: Node) -> bool:
    gives_a_flag = any(value.dtype == "bool" for value in node.outputs)
    return gives_a_flag or node.short_op == "_local_scalar_dense" or "non_finite_check" in node.op
