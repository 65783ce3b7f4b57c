"""How far each module's half-precision values are from overflowing."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

from ..model.dtypes import HALVES, largest
from ..model.graph import Node, Stage, Value
from ..model.trend import Sample
from .masks import constants_in


def peaks(stage: Stage, scalars: Mapping[str, Mapping[str, float]]) -> Iterator[tuple[Node, Value, float]]:
    """Each half-precision result of forward, with its greatest magnitude that is no mask."""
    masks = constants_in(stage, scalars)
    for node in stage.nodes:
        for value in node.outputs if node.call.phase == "forward" else ():
            size = value.max_abs
            if node.id in masks:  # A mask's constant is meant to be huge, and does not grow.
                size = max(value.high or 0.0, 0.0) if masks[node.id] < 0 else max(-(value.low or 0.0), 0.0)
            if size and value.dtype in HALVES and node.kind != "view":
                yield node, value, size


def sample(stage: Stage, step: int) -> list[Sample]:
    tightest: dict[str, Sample] = {}
    for node, value, size in peaks(stage, {}):
        call, headroom = node.call, math.log2(largest(value.dtype) / size)
        if call.module not in tightest or headroom < tightest[call.module].headroom:
            file, line = call.site or (None, None)
            tightest[call.module] = Sample(step, call.module, value.dtype, size, headroom, call.name, file, line)
    return list(tightest.values())
