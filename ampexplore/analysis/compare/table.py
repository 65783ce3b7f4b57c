"""Lists the pairs of values of two sides, in the order of the run."""

from __future__ import annotations

import math
from collections.abc import Collection

from ...model.comparison import Place, ValuePair
from ...model.dtypes import is_float
from ...model.graph import Phase
from ...model.miscompilation import Miscompilation
from .limits import explained
from .pairing import Match, Pairing
from .results import Matching, PairedResult
from .rows import gap


def inner_pairs(matching: Matching, spoilt: Collection[tuple[str, int]], phase: Phase) -> list[ValuePair]:
    """Calls that merely have one name may compute other things, so twins that disagree count only if `spoilt`."""
    one, two = matching.pairings
    is_longer = len(one.x.values) > 1.5 * len(two.x.values) and not two.has_extra_rows
    pairing = two if one.has_extra_rows or is_longer else one
    x, y, pairs = pairing.x, pairing.y, []
    for index, value in enumerate(x.values):
        twin = pairing.twins.get(index)
        is_spoilt = twin and (x.letter, index) in spoilt and (y.letter, twin.other) in spoilt
        if value.role in ("output", "change") or (phase == "backward" and (value.gradient is None or value.is_leaf)):
            continue
        if not is_spoilt and (value.moves or value.is_leaf or not is_float(value.dtype)):
            continue
        if match := twin if is_spoilt else pairing.counterpart(index, phase):
            pairs.append(value_pair(pairing, index, match, phase))
    return pairs if phase == "forward" else pairs[::-1]


def value_pair(pairing: Pairing, index: int, match: Match, phase: Phase) -> ValuePair:
    x, y = pairing.x, pairing.y
    mine = [layer.rows(phase)[x.span(index)] for layer in (x.wide, x.given)]
    theirs = [layer.rows(phase)[match.rows] for layer in (y.wide, y.given)]
    errors, elements = [gap(*mine) or 0.0, gap(*theirs) or 0.0], math.prod(x.values[index].shape)
    limit = explained("output" if phase == "forward" else "gradient", [x.runs.format, y.runs.format], errors, elements)
    ends = [(x, index), (y, match.other)]
    if x.letter == "b":
        ends, mine, theirs = ends[::-1], theirs, mine
    a, b = (side.place(side.values[own].site, phase) for side, own in ends)
    dtypes = ends[0][0].dtype(ends[0][1]), ends[1][0].dtype(ends[1][1])
    return ValuePair(a, b, x.values[index].name, dtypes, gap(mine[1], theirs[1]), limit, gap(mine[0], theirs[0]))


def result_pair(matching: Matching, result: PairedResult, limit: float) -> ValuePair:
    ends = [(side, own[0]) for side, own in matching.of(result)]
    a, b = (side.place(side.values[index].site, result.phase) for side, index in ends)
    one, two = ((side.final.sketches[index] or side.values[index]).dtype for side, index in ends)
    gaps = matching.gap(result), limit, matching.wide_gap(result)
    return ValuePair(a, b, result.name, (one, two), *gaps, is_result=True, is_change=result.kind == "change")


def trial_pairs(fault: Miscompilation) -> list[ValuePair]:
    """The gap in the results, when the backend is given the graph up to each call that was tried."""
    return [
        ValuePair(
            Place(*site, fault.phase, "a"),
            Place(*site, fault.phase, "b"),
            f"{fault.result}, compiled up to here",
            ("", ""),
            apart,
            fault.explained,
            None,
        )
        for site, apart in fault.steps
    ]
