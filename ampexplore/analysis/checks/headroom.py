"""Float16 values that are close to overflowing."""

from __future__ import annotations

from collections.abc import Iterator

from ...model.dtypes import FLOAT16_MAX
from ...model.graph import Node, Value
from ..words import figure
from .facts import Candidate, Facts, floats, read_values

CHECKS = ("low-headroom",)

_FACTOR = 4
_LIMIT = FLOAT16_MAX / _FACTOR


def check(facts: Facts) -> Iterator[Candidate]:
    """Once something has overflowed, that is the finding."""
    masked: set[str | None] = set()
    near: list[tuple[float, Node]] = []
    for node in facts.nodes:
        if node.call.phase != "forward" or not floats(node.outputs):
            continue
        value, operands = node.outputs[0], floats(read_values(node))
        has_constant = any(number <= -_LIMIT for number in facts.scalars(node).values())
        if has_constant or not operands or any(v.producer in masked or _is_mask(v) for v in operands):
            masked.update([node.id] if (value.low or 0) <= -_LIMIT or value.nonfinite else [])
        elif value.nonfinite and value.dtype == "float16":
            return
        peak = (value.high if node.id in masked else value.max_abs) or 0
        if value.dtype == "float16" and node.kind != "view" and operands and peak > _LIMIT:
            near.append((peak, node))
    if near:
        peak, node = max(near, key=lambda pair: pair[0])
        others = f" {len(near) - 1:,} more results are within a factor of {_FACTOR}." * (len(near) > 1)
        yield Candidate(
            CHECKS[0],
            "note",
            f"The result of {facts.name(node)} reaches {figure(peak)}, and float16 ends at {figure(FLOAT16_MAX)}: "
            f"values {FLOAT16_MAX / peak:.2g} times as large would overflow.{others}",
            f"Use bfloat16, or let repair(margin={_FACTOR}) find the calls to keep in float32.",
            [node],
            weight=2.0**61,
        )


def _is_mask(value: Value) -> bool:
    """One that came from outside."""
    return not value.producer and (value.high or 0) <= 0 and ((value.low or 0) <= -_LIMIT or bool(value.nonfinite))
