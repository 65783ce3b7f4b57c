"""Float16 values that are close to overflowing."""

from __future__ import annotations

from collections.abc import Iterator

from ...model.dtypes import FLOAT16_MAX
from ..headroom import peaks
from ..words import figure
from .facts import Candidate, Facts

CHECKS = ("low-headroom",)

_FACTOR = 4


def check(facts: Facts) -> Iterator[Candidate]:
    """Once something has overflowed, that is the finding."""
    halves = (
        found
        for found in peaks(facts.stage, facts.evidence.scalars)
        if found[1].dtype == "float16" and not found[1].nonfinite
    )
    near = [(peak, node) for node, _, peak in halves if peak > FLOAT16_MAX / _FACTOR]
    if near and not any(special != "-inf" for special in facts.evidence.specials.values()):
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
