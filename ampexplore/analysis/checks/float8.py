"""Casts to float8 whose values do not fit its range."""

from __future__ import annotations

from collections.abc import Iterator

from ...model.dtypes import FORMATS
from ..words import figure, percent
from .facts import Candidate, Facts, base, in_float32

CHECKS = ("float8-saturation", "float8-flush")

# Of a tensor's norm. Ordinary rounding to e4m3 costs 3%, and a scale by the largest element loses far less than that.
_NOTABLE, _GRAVE = 0.05, 0.25
_MANY = 0.01  # Of the elements, where a clamp has hidden by how much they were cut.


def check(facts: Facts) -> Iterator[Candidate]:
    for node_id, lost in facts.evidence.float8_losses.items():
        node = facts.by_id[node_id]
        source, result = node.inputs[-1], node.outputs[0]
        saturated, flushed = ((count or 0) / (result.numel or 1) for count in (result.saturated, result.flushed))
        if (row := FORMATS.get(result.dtype)) is None or (lost < _NOTABLE and saturated < _MANY):
            continue
        if result.nonfinite:  # That is an `overflow`.
            continue
        clamps = [maker for maker in [facts.maker(source)] if maker and base(maker).startswith("clamp")]
        if saturated:
            peak = (clamps[0].inputs[0] if clamps else source).max_abs or 0
            said = f"gets values of up to {figure(peak)}, and {result.dtype} ends at {figure(row.largest)}: "
            said += f"{percent(saturated)} of them are cut off"
        else:
            said = f"gets values near {figure(source.typical or 0)}, and the least {result.dtype} is "
            said += f"{figure(row.tiny)}: {percent(flushed)} of them become zero"
        share = f", which loses {percent(lost)} of the tensor's norm" * (lost >= _NOTABLE)
        yield Candidate(
            CHECKS[not saturated],
            "warning" if max(lost, saturated) > _GRAVE else "note",
            f"{facts.at(node)} {said}{share}.",
            "Scale the tensor so that its largest element meets the format's, and undo that after the product.",
            [node, *clamps],
            covers={node.id},
            to_try=None if clamps else in_float32([node]),
            if_harmed="error",
            if_unharmed=None if clamps else "note",  # The float32 run has the clamp too, so it cannot show the harm.
            weight=2.0**62,
        )
