"""Finds out whether the float32 runs of two sides still have some of the roundings of half precision.

If they do, a small gap between them proves no difference in logic. We then call the comparison blurred.
"""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

from ...model.dtypes import HALVES
from ...model.sketches import Sketch
from ...model.thresholds import FLOAT32_NOISE, SAME_IN_FLOAT32, THRESHOLDS
from . import limits, origins
from .pairing import Pairing
from .results import Matching
from .side import Runs


class Blur(NamedTuple):
    """Why a difference in logic as small as rounding could not be seen. The `reason` is one of these:

    - "no_reference": the float32 run of `side` raises the exception `name`.
    - "rounded_leaf": the weight or input `name` has these two `dtypes`, and its values are a rounding apart.
    - "leak": the op `name` stays in half precision in a float32 run.
    - "rounded_merge": the weight `name` of `side` was worked out from the other side's, and stored in `dtypes[0]`.
    - "earlier_gradients": the sides add to gradients that are a rounding apart.
    """

    reason: Literal["no_reference", "rounded_leaf", "leak", "rounded_merge", "earlier_gradients"]
    name: str = ""
    side: str = ""
    dtypes: tuple[str, ...] = ()


def missing_reference(a: Runs, b: Runs) -> Blur | None:
    for letter, runs in (("a", a), ("b", b)):
        if runs.float32.failure:
            return Blur("no_reference", runs.float32.failure.kind, letter)
    return None


def blur_of(matching: Matching, dtype: str) -> Blur | None:
    """What blurs two float32 runs, if anything. `dtype` is the coarser format of the runs as captured."""
    if blur := _rounded_leaf(matching.pairings[0], dtype) or _leak(matching):
        return blur
    results = matching.outputs + matching.all_gradients
    if any(matching.wide_gap(result) > limits.noise_in(result.kind, FLOAT32_NOISE) for result in results):
        return _rounded_merge(matching, dtype)
    return _earlier_gradients(matching, dtype)


def _rounded_leaf(pairing: Pairing, dtype: str) -> Blur | None:
    for index, match in pairing.leaves.items():
        mine, theirs = pairing.x.values[index], pairing.y.values[match.other]
        if mine.dtype == theirs.dtype:
            continue
        gap = pairing.gap(index, match) or 0
        if SAME_IN_FLOAT32 < gap < THRESHOLDS[dtype].roundoff:
            return Blur("rounded_leaf", mine.name, dtypes=(mine.dtype, theirs.dtype))
    return None


def _leak(matching: Matching) -> Blur | None:
    leak = matching.sides[0].runs.float32.leak or matching.sides[1].runs.float32.leak
    if leak and any(matching.wide_gap(result) > SAME_IN_FLOAT32 for result in matching.outputs):
        return Blur("leak", leak)
    return None


def _rounded_merge(matching: Matching, dtype: str) -> Blur | None:
    """Weights that one side has worked out from the other's, as by a merge or a fold, were rounded to be stored."""
    own_weights = [_own_weights(matching, pairing) for pairing in matching.pairings]
    if not all(own_weights) or origins.are_rearranged(*own_weights):
        return None
    a, b = matching.sides
    if a.calls == b.calls and not _were_merged_beforehand(matching.pairings[0], dtype):
        return None
    # The side with fewer weights of its own is the one that has merged them.
    for side, weights in sorted(zip(matching.sides, own_weights, strict=True), key=lambda pair: len(pair[1])):
        for weight in weights:
            if weight.dtype in HALVES:
                return Blur("rounded_merge", weight.name, side.letter, (weight.dtype,))
    return None


def _own_weights(matching: Matching, pairing: Pairing) -> list[Sketch]:
    """The weights of a pairing's first side that the other side lacks, or uses for something else."""
    lookalikes = [pairing.x.values[index] for index in sorted(matching.lookalikes[pairing.x.letter])]
    return list(dict.fromkeys(origins.strange_weights(pairing) + lookalikes))


def _were_merged_beforehand(pairing: Pairing, dtype: str) -> bool:
    """For the same code on both sides: whether its weights are a rounding apart, or a factor has moved among them."""
    gaps = (pairing.gap(index, match) or 0 for index, match in pairing.leaves.items())
    if max(gaps, default=math.inf) < THRESHOLDS[dtype].roundoff:
        return True
    return origins.is_factor_moved(pairing, near=THRESHOLDS[dtype].harmless, far=THRESHOLDS[dtype].tolerance)


def _earlier_gradients(matching: Matching, dtype: str) -> Blur | None:
    """What earlier micro-batches have left in `.grad` keeps its rounding in the float32 runs."""
    one, two = (side.runs.given.earlier_gradients for side in matching.sides)
    is_rounded = one != two and math.isclose(one, two, rel_tol=THRESHOLDS[dtype].harmless)
    if is_rounded and any(matching.wide_gap(result) > SAME_IN_FLOAT32 for result in matching.changes):
        return Blur("earlier_gradients")
    return None
