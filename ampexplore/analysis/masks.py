"""Tells masks from results. A mask is no error, and would drown all other elements of its tensor.

A mask is -inf, or a huge constant that was filled in, added, or given as an input or a buffer. It is known by where it
comes from: a value that arithmetic on data has produced is never one, whatever its size.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

from ..model.accuracy import CallSite
from ..model.dtypes import FLOAT16_MAX, is_float
from ..model.graph import Node, Stage, Value
from ..model.op_names import CARRY_MASKS, CARRY_ZEROS, FILLS, MATRIX_KERNELS, TRIANGLES
from ..model.recording import Recording
from ..model.thresholds import LEAST_MASK

NO_MASK = -math.inf  # The edge of a tensor that has no finite mask.

_ZEROING = FILLS | TRIANGLES | frozenset("relu threshold clamp clamp_min hardtanh zeros zeros_like eye".split())
_GAP = 100  # A mask that comes from outside is at least this many times the other elements of its tensor.


class Masks:
    """Where the masks of a recording's tensors begin.

    An edge is half of the mask's constant. The elements beyond it, away from zero, are masks.
    """

    def __init__(self, recording: Recording) -> None:
        stage = recording.stages["eager"]
        self._constants = constants_in(stage, recording.evidence.scalars)
        self._outputs = {output.name: output.node_id for output in recording.evidence.outputs}
        self._sites = {CallSite.of(node.call): NO_MASK for node in stage.nodes} if self._constants else {}
        for node_id in self._constants:
            self._sites[CallSite.of(recording.by_id[node_id].call)] = self.edge_of_node(node_id)
        given = (value for node in stage.nodes for value in node.inputs if value.name and not value.producer)
        self._given = {value.name: constant / 2 for value in given if (constant := _given(value))}
        # What would have run after an exception may hold any of the masks that were made before it.
        negative = [constant for constant in self._constants.values() if constant < 0]
        self._unseen = max(negative) / 2 if negative and stage.failure else NO_MASK

    def edge_of_node(self, node_id: str) -> float:
        return self._constants.get(node_id, NO_MASK) / 2

    def edge_of_output(self, name: str) -> float:
        return self.edge_of_node(self._outputs[name]) if name in self._outputs else self._unseen

    def edge_of_given(self, name: str) -> float:
        """Of an input or a buffer."""
        return self._given.get(name, NO_MASK)

    def edge_of_site(self, site: CallSite) -> float:
        return self._sites.get(site, self._unseen)


def padded_outputs(recording: Recording) -> set[str]:
    """The outputs whose only inf or NaN was filled into a part of them, on purpose."""
    padded = set()
    for output in recording.evidence.outputs:
        node = recording.by_id[output.node_id]
        while node.kind != "op" and node.inputs and node.inputs[0].producer:
            node = recording.by_id[node.inputs[0].producer]
        is_fill = node.short_op.rstrip("_") in FILLS - {"copy"}
        has_finite_data = not any(value.nonfinite for value in node.inputs if value.numel != 1)
        if 0 < output.nonfinite < output.numel and is_fill and has_finite_data:
            padded.add(output.name)
    return padded


def unmasked_outputs(recording: Recording) -> set[str]:
    """The outputs that no mask reaches. Minus infinity is a fault there, as it is in the logarithm of an underflow."""
    return {output.name for output in recording.evidence.outputs if not _can_hold_mask(recording, output.node_id)}


def _can_hold_mask(recording: Recording, node_id: str) -> bool:
    """Walks back from a result. Behind a logarithm, a mask is a zero that was given, filled in, or made of a mask."""
    queue = [(node_id, False)]
    seen = set(queue)
    for current, is_zero in queue:
        node = recording.by_id[current]
        name, given = node.short_op.rstrip("_"), [value for value in node.inputs if not value.producer]
        is_spoilt = any(value.nonfinite for value in node.outputs)
        if is_zero:
            if name in _ZEROING or any(value.dtype == "bool" for value in node.inputs):
                return True
            if name in ("_softmax", "exp", "sigmoid"):
                is_zero = False
            elif node.kind == "op" and name not in CARRY_ZEROS:
                continue
            elif any(value.low == 0 for value in given):
                return True
        elif _brings_mask(node, given, recording.evidence.scalars.get(current, {})):
            return True
        elif name in ("log", "log2", "log10"):
            is_zero = True
        elif node.kind == "op" and name not in CARRY_MASKS and not is_spoilt:
            continue
        earlier = {(read, is_zero) for read in (*node.reads, *node.after)} - seen
        seen |= earlier
        queue += earlier
    return False


def _brings_mask(node: Node, given: list[Value], scalars: Mapping[str, float]) -> bool:
    if node.kind == "opaque" and any(value.nonfinite for value in node.outputs):
        return True
    is_written = any(number <= -LEAST_MASK or math.isinf(number) for number in scalars.values())
    return is_written or any(value.nonfinite or _given(value) for value in given)


def constants_in(stage: Stage, scalars: Mapping[str, Mapping[str, float]]) -> dict[str, float]:
    """The constant of the mask that each node's result holds, by the node's id. `scalars` are the evidence's."""
    found: dict[str, float] = {}
    parts: set[str | None] = set()  # The views of only some of a tensor's elements.
    for node in stage.nodes:
        if node.short_op in ("slice", "select", "index") or (node.kind == "view" and parts.intersection(node.reads)):
            parts.add(node.id)
        result = next((value for value in node.outputs if is_float(value.dtype)), None)
        if result is None or ((result.max_abs or 0) < LEAST_MASK and not result.nonfinite):
            continue
        if constant := _made(node, result, scalars.get(node.id, {}), parts) or _passed_on(node, result, found):
            found[node.id] = constant
    return found


def _made(node: Node, result: Value, scalars: Mapping[str, float], parts: set[str | None]) -> float | None:
    """The constant of a mask that this op makes."""
    name = node.short_op.rstrip("_")
    if node.kind == "opaque" or name == "lift_fresh":
        return _given(result)
    if node.short_op in ("add_", "sub_") and node.inputs[0].producer in parts and "other" in scalars:
        added = scalars["other"] if name == "add" else -scalars["other"]
        return added if added <= -LEAST_MASK else None
    single = [value.low for value in node.inputs if value.numel == 1 and value.low]
    constants = [number for number in (*scalars.values(), *single) if _is_huge(number)]
    data = [value for value in node.inputs if value.numel != 1]
    if result.low and _is_huge(result.low) and not any((value.max_abs or 0) >= LEAST_MASK for value in data):
        constants.append(result.low)
    is_indicator = all(map(_has_only_zeros_and_ones, data))
    makes_mask = name in FILLS or (name == "mul" and is_indicator and result.numel != 1)
    is_plain_copy = name == "copy" and result.numel == 1
    return min(constants, key=abs) if constants and makes_mask and not is_plain_copy else None


def _passed_on(node: Node, result: Value, known: Mapping[str, float]) -> float | None:
    """The constant of an operand's mask, as much of it as the result still holds."""
    if node.short_op in MATRIX_KERNELS - {"baddbmm"}:
        return None
    held = [known.get(value.producer) if value.producer else _given(value) for value in node.inputs]
    constant = min(filter(None, [*held, *map(known.get, node.after)]), key=abs, default=None)
    if constant is None:
        return None
    extremes = [end for end in (result.low, result.high) if end and abs(end) >= LEAST_MASK]
    alike = [end for end in extremes if end * constant > 0]
    if alike:
        return min(constant, *alike, key=abs)
    if result.nonfinite:  # Float16 makes -inf of a mask such as -1e9.
        return constant
    is_negated = node.short_op.rstrip("_") in ("neg", "sub", "rsub")
    return -constant if is_negated and extremes else None


def _given(value: Value) -> float | None:
    """The constant of a mask that comes from outside: it is far below all other elements."""
    if value.role == "parameter" or value.low is None or value.high is None or value.low > -LEAST_MASK:
        return None
    others = -value.low / _GAP
    typical = value.typical or 0
    has_gap = abs(value.high) < others and (typical < others or typical > -value.low / 2)
    return value.low if has_gap else None


def _is_huge(number: float) -> bool:
    """Positive constants are mostly data. Only a dtype's greatest number, or more, hides a distance from `min`."""
    return math.isfinite(number) and (number <= -LEAST_MASK or number >= FLOAT16_MAX)


def _has_only_zeros_and_ones(value: Value) -> bool:
    return value.dtype == "bool" or (value.low in (0, 1) and value.high in (0, 1) and value.typical in (1, None))
