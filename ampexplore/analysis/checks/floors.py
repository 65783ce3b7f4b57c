"""A sum of terms of both signs can come out near zero by chance. Its error is then judged against the terms."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from ...model.graph import GRADIENT_STORE, Node, Value
from .facts import MATRIX_OPS, Facts, base, floats

_MOST_STEPS = 12  # Between a result and the sums that it is made of.
_FEW = 8


@dataclass(frozen=True, slots=True)
class Floors:
    """The least norm by which to judge each of the `outputs`, and as a multiple of its own each of the `gradients`."""

    outputs: dict[str, float] = field(default_factory=dict)
    gradients: dict[str, float] = field(default_factory=dict)


def noise_floors(facts: Facts) -> Floors:
    outputs = {
        out.name: _floor(facts, facts.by_id[out.node_id], out.numel, _MOST_STEPS) for out in facts.evidence.outputs
    }
    gradients = {
        node.outputs[0].name.removesuffix(".grad"): _of_bias(facts, node)
        for node in facts.nodes
        if node.call.name == GRADIENT_STORE and node.inputs and node.outputs and len(node.outputs[0].shape) == 1
    }
    return Floors(outputs, gradients)


def _floor(facts: Facts, node: Node | None, numel: int, steps: int) -> float:
    if node is None or not (steps and node.inputs and node.outputs):
        return 0.0
    if len(node.inputs) == 1 and (node.kind != "op" or base(node) in ("div", "mul", "neg", "tanh")):
        factor = (node.outputs[0].max_abs or 0) / (node.inputs[0].max_abs or 1) if node.kind == "op" else 1
        return factor * _floor(facts, facts.maker(node.inputs[0]), numel, steps - (node.kind == "op"))
    terms = floats(node.inputs)[-2:]
    if _is_remainder(facts, node):
        return (terms[0].typical or 0) * math.sqrt(numel)
    if numel <= _FEW and base(node) in ("add", "sub"):
        return max((_floor(facts, facts.maker(term), numel, steps - 1) for term in terms), default=0.0)
    if numel <= _FEW and base(node) == "mul" and len(terms) == 2:
        pairs = (terms, terms[::-1])
        return max(_floor(facts, facts.maker(one), numel, steps - 1) * (two.typical or 0) for one, two in pairs)
    if base(node) in ("sum", "mean") and terms and terms[0].numel == 1:
        return _floor(facts, facts.maker(terms[0]), numel, steps - 1)
    if numel > _FEW or not any(map(_has_both_signs, terms)):
        return 0.0
    size = math.prod(value.typical or 0 for value in terms)
    if base(node) in ("sum", "mean"):
        return size * ((terms[0].numel or 1) / numel if base(node) == "sum" else 1) / 2
    width = terms[0].shape[-1] if base(node) in MATRIX_OPS else None
    return 2 * size * math.sqrt(width * numel) if isinstance(width, int) else 0.0


def _of_bias(facts: Facts, store: Node) -> float:
    """It sums the gradients of all samples, which cancel where their labels are balanced."""
    node, stored = facts.maker(store.inputs[-1]), store.outputs[0]
    while node and node.kind != "op" and node.inputs:
        node = facts.maker(node.inputs[0])
    if not (node and floats(node.inputs)) or not (base(node) == "sum" or base(node).endswith("norm_backward")):
        return 0.0
    terms = floats(node.inputs)[0]
    if not _has_both_signs(terms):
        return 0.0
    # The recorded numbers still hold the loss scale, which this ratio cancels.
    return (terms.typical or 0) * (terms.numel or 1) / (stored.numel or 1) / 2 / (stored.typical or 1)


def _has_both_signs(value: Value) -> bool:
    return (value.low or 0) < 0 < (value.high or 0)


def _is_remainder(facts: Facts, node: Node) -> bool:
    """`x - x.half()` is the very rounding error, and is zero in float32."""
    if base(node) != "sub" or len(node.inputs) != 2:
        return False
    one, two = (facts.recording.origin(value, through=("cast",)) for value in node.inputs)
    return one is two
