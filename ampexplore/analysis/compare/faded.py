"""Finds the calls that are given equal inputs on both sides and give other results, however little of that lasts."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from ...model.dtypes import is_float
from ...model.thresholds import SAME_IN_FLOAT32, SAME_IN_FLOAT64
from .pairing import Match, Pairing


class Split(NamedTuple):
    """A `value` of a pairing's first side, its `match`, and their `gap` in the reference runs."""

    value: int
    match: Match
    gap: float
    has_other_arguments: bool


def splits(pairing: Pairing) -> Iterator[Split]:
    """In the order of the run, among the values that the outputs are made from."""
    x = pairing.x
    is_unequal = _from_unequal_leaves(pairing)
    for index in sorted(x.behind_outputs):
        value = x.values[index]
        if value.role or value.moves or is_unequal[index] or not (is_float(value.dtype) and x.from_input[index]):
            continue
        twin = pairing.twins.get(index)
        is_same_call = twin is not None and _has_equal_operands(pairing, index, twin.other)
        match = twin if is_same_call else pairing.counterpart(index)
        if match and (gap := pairing.gap(index, match)):
            has_other_arguments = is_same_call and _differ(value.arguments, pairing.y.values[match.other].arguments)
            yield Split(index, match, gap, has_other_arguments)


def is_same_code(pairing: Pairing) -> bool:
    """Whether both sides make the same calls on the very same weights and inputs."""
    x = pairing.x
    gaps = (pairing.gap(index, pairing.leaves[index]) if index in pairing.leaves else None for index in x.leaves)
    return x.calls == pairing.y.calls and all(gap == 0 for gap in gaps)


def _differ(mine: dict[str, str], theirs: dict[str, str]) -> bool:
    """Whether two calls were given other arguments. A constant that was written with fewer digits is the same."""
    for name in mine | theirs:
        one, two = mine.get(name, ""), theirs.get(name, "")
        try:
            is_same = one == two or math.isclose(float(one), float(two), rel_tol=SAME_IN_FLOAT32)
        except ValueError:
            is_same = False
        if not is_same:
            return True
    return False


def _has_equal_operands(pairing: Pairing, index: int, other: int) -> bool:
    mine, theirs = pairing.x.values[index].operands, pairing.y.values[other].operands
    if len(mine) != len(theirs):
        return False
    return all(pairing.agrees(one, pairing.same_shape(one, two)) for one, two in zip(mine, theirs, strict=True))


def _from_unequal_leaves(pairing: Pairing) -> list[bool]:
    """For each value, whether it is made from a tensor that the other side lacks, or has rounded in another way."""
    found: list[bool] = []
    for index, value in enumerate(pairing.x.values):
        if value.is_leaf:
            match = pairing.counterpart(index)
            found.append(match is None or (pairing.gap(index, match) or 0) > SAME_IN_FLOAT64)
        else:
            found.append(any(found[operand] for operand in value.operands))
    return found
