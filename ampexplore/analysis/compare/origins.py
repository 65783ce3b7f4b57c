"""Where two runs part.

A value with no counterpart is harmless if all that follows from it agrees again, as attention's scores do beside a
fused kernel. So each search starts at the results that differ, and goes back only through values that differ too.
"""

from __future__ import annotations

import math
from collections import defaultdict
from typing import NamedTuple

from ...model.accuracy import CallSite
from ...model.comparison import Cause
from ...model.dtypes import HALVES, is_float
from ...model.graph import Phase
from ...model.op_names import MOVING_CALLS
from ...model.sketches import Sketch
from ...model.thresholds import SAME_IN_FLOAT32
from .pairing import Match, Pairing
from .side import Side, reached


class Parting(NamedTuple):
    """The `first` value that differs, its `twin` if it has one, and all that differ on the way to the results."""

    first: int
    twin: int | None
    spoilt: set[int]


def first_spoilt(pairing: Pairing, outputs: list[int]) -> Parting:
    """Masks, positions and other constants often differ only in form, so the search is for an activation."""
    side = pairing.x
    spoilt = side.behind(outputs, pairing.is_matched)

    def rank(index: int) -> tuple[bool, ...]:
        value = side.values[index]
        is_computed = not (value.moves or value.role) and is_float(value.dtype)
        is_activation = is_computed and side.from_input[index]
        return not (is_activation and side.from_weights[index]), not is_activation, not is_computed

    index = min(spoilt, key=lambda index: (rank(index), index))
    twin = pairing.twins.get(index)
    return Parting(index, twin and twin.other, spoilt)


def traced_back(pairing: Pairing, parting: Parting) -> Parting:
    """From an activation on to what it was made from, as far as that is seen to differ from its own twin."""
    x, y = pairing.x, pairing.y
    found, waiting, seen = [parting[:2]], [parting[:2]], {parting.first}
    for index, twin in waiting:
        for operand, match in _operands(pairing, index, twin):
            if operand in seen or pairing.agrees(operand, match):
                continue
            seen.add(operand)
            if operand in parting.spoilt or (match and not pairing.is_matched(operand)):
                is_origin = match is not None
            elif match and not x.reads_weights(operand) and x.values[operand].role != "input":
                # The same rows in another order. That is the origin only if its own operands are in one order.
                inner = _operands(pairing, operand, match.other)
                is_origin = all(pairing.agrees(*pair) for pair in inner if pair[1] or x.from_input[pair[0]])
            else:
                continue
            waiting.append((operand, match and match.other))
            if is_origin and match and y.values[match.other].is_leaf == x.values[operand].is_leaf:
                found.append(waiting[-1])
    return Parting(*min(found, key=lambda pair: pair[0]), parting.spoilt)


def _operands(pairing: Pairing, index: int, twin: int | None) -> list[tuple[int, Match | None]]:
    """Each operand with what stands in its place in the twin's call, or else with its own twin."""
    mine = pairing.x.values[index].operands
    theirs = () if twin is None else pairing.y.values[twin].operands
    pairs = []
    for position, operand in enumerate(mine):
        options = [pairing.same_shape(operand, other) for other in theirs]
        own = pairing.twins.get(operand)
        in_place = options[position] if len(theirs) == len(mine) else None
        agreeing = next((match for match in options if pairing.agrees(operand, match)), None)
        pairs.append((operand, agreeing or (own if own and own.other in theirs else in_place or own)))
    return pairs


def cause_of(pairings: tuple[Pairing, Pairing], indices: list[int]) -> Cause:
    """Given where each side parts from the other."""
    sides = [pairing.x for pairing in pairings]
    values = [side.values[index] for side, index in zip(sides, indices, strict=True)]
    if any(value.random for value in values):
        return "random"
    if any(value.role == "input" for value in values):
        return "inputs"
    if any(value.role in ("parameter", "buffer") for value in values):
        return "weights"
    strange = list(map(_strange_leaves, pairings, indices))
    weights = [[leaf for leaf in leaves if leaf.role == "parameter"] for leaves in strange]
    if all(weights) and not (are_rearranged(*weights) or are_rearranged(*map(strange_weights, pairings))):
        return "weights"
    has_input = [any(leaf.role == "input" for leaf in leaves) for leaves in strange]
    return "inputs" if all(has_input) and all(map(Side.reads_weights, sides, indices)) else "logic"


def other_arguments(a: Sketch, b: Sketch) -> dict[str, tuple[str | None, str | None]]:
    """The arguments that two calls of one function were given differently, such as a norm's `eps`."""
    if a.site.call != b.site.call:
        return {}
    found = {}
    for name in a.arguments | b.arguments:
        one, two = a.arguments.get(name), b.arguments.get(name)
        # One side may give by position what the other gives by name.
        is_moved = (one is None and two in a.arguments.values()) or (two is None and one in b.arguments.values())
        if one != two and not is_moved:
            found[name] = one, two
    return found


def _strange_leaves(pairing: Pairing, index: int) -> list[Sketch]:
    """The weights and inputs that a call reads, perhaps through views, and that the other side lacks."""
    values = pairing.x.values
    read = pairing.x.behind([index], lambda other: not (values[other].moves or values[other].is_leaf))
    return [values[leaf] for leaf in read if values[leaf].is_leaf and not is_shared(pairing, leaf)]


def strange_weights(pairing: Pairing) -> list[Sketch]:
    """All the weights that the other side lacks."""
    side = pairing.x
    weights = (index for index in side.leaves if side.values[index].role == "parameter")
    return [side.values[index] for index in weights if not is_shared(pairing, index)]


def is_shared(pairing: Pairing, leaf: int) -> bool:
    """Whether the other side has this tensor. The same rows in another order are other numbers under one name."""
    namesake = pairing.leaves.get(leaf)
    return pairing.agrees(leaf, namesake) if namesake else pairing.is_matched(leaf)


def are_rearranged(mine: list[Sketch], theirs: list[Sketch]) -> bool:
    """Weights that are transposed, or split along any axis, have other rows and the same norm."""
    norms = [math.hypot(*(leaf.norm or 0 for leaf in leaves)) for leaves in (mine, theirs)]
    return math.isclose(*norms, rel_tol=SAME_IN_FLOAT32)


def is_factor_moved(pairing: Pairing, near: float, far: float) -> bool:
    """Whether a call's results are `near` each other, although both its weights and its operands are `far`."""
    side = pairing.x

    def gap(index: int) -> float | None:
        return pairing.gap(index, pairing.twins[index]) if index in pairing.twins else None

    for index in filter(side.reads_weights, sorted(side.behind_outputs)):
        if (apart := gap(index)) is not None and apart < near:
            differing = [operand for operand in side.values[index].operands if (gap(operand) or 0) > far]
            if {side.values[operand].role for operand in differing} >= {"parameter", ""}:
                return True
    return False


def rounded_integers(side: Side, outputs: list[int]) -> CallSite | None:
    """The cast to half precision that changes integers which are then only moved about, until they are returned."""
    values = side.values

    def computes(index: int) -> bool:
        call = values[index].site.call
        return not (values[index].moves or call in MOVING_CALLS or call == "where")

    for index in sorted(side.behind(outputs, computes)):
        operands = values[index].operands
        is_cast = bool(operands) and not is_float(values[operands[0]].dtype) and side.dtype(index) in HALVES
        if is_cast and side.error(index, side.given) and not side.error(operands[0], side.given):
            return values[index].site
    return None


class Consumers:
    """For backward: the gradient of a value comes from those of the values that were made from it."""

    def __init__(self, side: Side) -> None:
        self._side = side
        self._direct: dict[int, list[int]] = defaultdict(list)
        for index, value in enumerate(side.values):
            for operand in value.operands:
                self._direct[operand].append(index)

    def __call__(self, index: int) -> tuple[int, ...]:
        """Within a custom Function or a checkpoint, values have no gradient, and the search goes on."""
        return tuple(other for other in self._onward(index) if self._side.values[other].gradient is not None)

    def _onward(self, index: int) -> list[int]:
        found = dict.fromkeys(direct := self._direct[index].copy())
        for other in direct:
            if self._side.values[other].gradient is None:
                direct += [further for further in self._direct[other] if further not in found]
                found |= dict.fromkeys(self._direct[other])
        return list(found)

    def blamed(self, index: int) -> CallSite:
        """The call whose derivative gave a value its gradient. Of several, a custom one, or one that gives none."""
        values = self._side.values
        custom = (site for other in self(index) if (site := values[other].backward))
        direct = [values[other] for other in self._direct[index] if is_float(values[other].dtype)]
        first = min(direct, key=lambda value: (value.gradient is not None, value.moves), default=values[index])
        cuts = (values[other].site for other in self._onward(index) if values[other].site.call in ("detach", "data"))
        return next(custom, None) or next(cuts, first.site)


def last_spoilt_gradient(pairing: Pairing, leaves: list[int]) -> tuple[CallSite, set[int]]:
    consumers = Consumers(pairing.x)
    spoilt = reached(leaves, consumers, lambda index: pairing.is_matched(index, "backward"))
    return consumers.blamed(max(spoilt)), spoilt


def first_inexact(side: Side, results: list[int], least: float, phase: Phase) -> CallSite:
    """Where one side's distance from its own reference first is `least`, on the way to these results."""

    def error(index: int) -> float | None:
        return side.error(index, side.given, phase)

    def is_exact(index: int) -> bool:
        return (found := error(index)) is not None and found < least

    if phase == "backward":
        consumers = Consumers(side)
        inexact = reached(results, consumers, is_exact)
        last = max(index for index in inexact if error(index) is not None or index in results)
        # A gradient is rounded to the dtype of its value, so it may be lost by a call that merely casts it.
        return side.values[last].site if side.dtype(last) in HALVES else consumers.blamed(last)
    inexact = side.behind(results, is_exact)
    first = min(index for index in inexact if error(index) is not None or index in results)
    # A call in float32 can only magnify what an earlier one has rounded.
    if side.runs.format in HALVES and error(first) != math.inf:
        while side.dtype(first) not in HALVES and (operands := side.values[first].operands):
            if not error(worst := max(operands, key=lambda operand: error(operand) or 0)):
                break
            first = worst
    return side.values[first].site
