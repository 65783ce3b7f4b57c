"""How far each module's half-precision values are from overflowing."""

from __future__ import annotations

import math
from collections.abc import Iterator

from ..model.dtypes import HALVES, largest
from ..model.graph import Node, Stage, Value
from ..model.trend import Sample

_FILLS = frozenset("masked_fill masked_fill_ where full full_like new_full fill fill_ scalar_tensor".split())
_MASK_BELOW = -1e3
_MASK_TOLERANCE = 0.05


def peaks(stage: Stage) -> Iterator[tuple[Node, Value, float]]:
    """Each half-precision result of forward, with its greatest magnitude that is no mask."""
    masks: dict[str, float] = {}
    for node in stage.nodes:
        for value in node.outputs if node.call.phase == "forward" else ():
            if _is_masked(node, value, masks):
                masks[node.id] = value.low or 0.0
            size = max(value.high or 0.0, 0.0) if node.id in masks else value.max_abs
            if size and value.dtype in HALVES and node.kind != "view":
                yield node, value, size


def sample(stage: Stage, step: int) -> list[Sample]:
    tightest: dict[str, Sample] = {}
    for node, value, size in peaks(stage):
        call, headroom = node.call, math.log2(largest(value.dtype) / size)
        if call.module not in tightest or headroom < tightest[call.module].headroom:
            file, line = call.site or (None, None)
            tightest[call.module] = Sample(step, call.module, value.dtype, size, headroom, call.name, file, line)
    return list(tightest.values())


def _is_masked(node: Node, value: Value, masks: dict[str, float]) -> bool:
    """Whether its least element is an attention mask's constant, which is meant to be huge and does not grow."""
    if value.low is None or value.low > _MASK_BELOW:
        return False
    from_zeros_and_ones = value.high == 0 and all((source.max_abs or 0) <= 1 for source in node.inputs)
    if node.short_op in _FILLS or from_zeros_and_ones:
        return True
    constants = [
        masks.get(source.producer) if source.producer else source.low if source.high == 0 else None
        for source in node.inputs
    ]
    return any(low and math.isclose(low, value.low, rel_tol=_MASK_TOLERANCE) for low in constants)
