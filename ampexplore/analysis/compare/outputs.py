"""Pairs the outputs of two sides: by name, then by their numbers, then as parts of each other or joined."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np

from ...model.dtypes import is_float
from ..words import listing
from .pairing import Match, Pairing
from .rows import Pool
from .side import Side

_NEIGHBOURS = 8  # An output that has no namesake and no equal is tried with so many on each side of its position.


class Paired(NamedTuple):
    """An `output` of the pairing's first side, and what stands for it on the second."""

    pairing: Pairing
    output: int
    match: Match


def pair_outputs(pairings: tuple[Pairing, Pairing]) -> list[Paired]:
    """Raises `ValueError` if none can be paired, or if two of one name cannot."""
    return _Outputs(pairings).paired()


class _Outputs:
    def __init__(self, pairings: tuple[Pairing, Pairing]) -> None:
        self._pairings = pairings
        self._a, self._b = pairings[0].x, pairings[1].x
        self._free = {side.letter: dict.fromkeys(side.outputs) for side in (self._a, self._b)}
        self._found: list[Paired] = []
        mine, theirs = ({side.values[index].name for index in side.outputs} for side in (self._a, self._b))
        # A position in a tuple is a name only if both tuples are as long.
        self._shared = mine if mine == theirs else {name for name in mine & theirs if not re.search(r"\[\d+\]", name)}

    def paired(self) -> list[Paired]:
        a, b = self._a, self._b
        for candidates in (self._namesakes, self._equals, self._nearest):
            for index, other in list(candidates()):
                if self._may_pair(a, index, b, other) and (match := self._pairings[0].same_shape(index, other)):
                    self._take(self._pairings[0], index, match)
        for pairing in self._pairings:
            for index in list(self._free[pairing.x.letter]):
                if match := self._joined_or_part(pairing, index):
                    self._take(pairing, index, match)
        mine, theirs = ({side.values[index].name for index in self._free[side.letter]} for side in (a, b))
        if not self._found or mine & theirs & self._shared:
            raise ValueError(
                f"The outputs cannot be matched: a returns {_described(a)}, and b returns {_described(b)}. "
                "Wrap one side in a function that returns the same values in the same shapes as the other."
            )
        return self._found

    def _take(self, pairing: Pairing, index: int, match: Match) -> None:
        mine, theirs = self._free[pairing.x.letter], self._free[pairing.y.letter]
        others = pairing.y.owners(match.rows) or [match.other]
        if index in mine and all(other in theirs for other in others):
            self._found.append(Paired(pairing, index, match))
            del mine[index]
            for other in others:
                del theirs[other]

    def _may_pair(self, x: Side, index: int, y: Side, other: int) -> bool:
        one, two = x.values[index], y.values[other]
        has_namesake = one.name in self._shared or two.name in self._shared
        return is_float(one.dtype) == is_float(two.dtype) and (one.name == two.name or not has_namesake)

    def _namesakes(self) -> Iterator[tuple[int, int]]:
        by_name = {self._b.values[other].name: other for other in self._b.outputs}
        for index in self._a.outputs:
            if (name := self._a.values[index].name) in self._shared:
                yield index, by_name[name]

    def _equals(self) -> Iterator[tuple[int, int]]:
        """Outputs are looked up by their first rows."""
        a, b, pairing = self._a, self._b, self._pairings[0]
        mine, theirs = ([i for i in self._free[side.letter] if len(side.values[i].rows)] for side in (a, b))
        if not (mine and theirs):
            return
        pool = Pool(b.wide.rows("forward"), b.starts[theirs])
        rows = pool.find(a.wide.rows("forward")[a.starts[mine]], pairing.tolerance)
        for index, row in zip(mine, rows, strict=True):
            if row >= 0 and pairing.agrees(index, pairing.same_shape(index, b.owner(row))):
                yield index, b.owner(row)

    def _nearest(self) -> Iterator[tuple[int, int]]:
        """Among those of one size, the closest pairs first."""
        pairing, options = self._pairings[0], []
        theirs = self._by_size(self._b)
        for size, mine in self._by_size(self._a).items():
            reach = _NEIGHBOURS + abs(len(mine) - len(theirs[size]))
            for position, index in enumerate(mine):
                for other in theirs[size][max(0, position - reach) : position + reach]:
                    if match := pairing.same_shape(index, other):
                        options.append((pairing.gap(index, match) or 0.0, index, other))
        return ((index, other) for _, index, other in sorted(options))

    def _by_size(self, side: Side) -> dict[Hashable, list[int]]:
        groups: dict[Hashable, list[int]] = defaultdict(list)
        for index in self._free[side.letter]:
            groups[math.prod(side.values[index].shape)].append(index)
        return groups

    def _joined_or_part(self, pairing: Pairing, index: int) -> Match | None:
        alike = [other for other in self._free[pairing.y.letter] if self._may_pair(pairing.x, index, pairing.y, other)]
        if not alike:
            return None
        lists: dict[str, list[int]] = defaultdict(list)
        for other in alike:
            lists[re.sub(r"\[\d+\]", "", pairing.y.values[other].name, count=1)].append(other)
        for group in lists.values():
            if len(group) > 1 and (match := pairing.joined(index, group)):
                return match
        pairing.pair_twins()
        return next(filter(None, (pairing.part_of(index, other) for other in alike)), None)


def is_whole(side: Side, match: Match) -> bool:
    """Whether a match is all of one value, in its own order."""
    return np.array_equal(match.rows, side.rows(match.other))


def _described(side: Side) -> str:
    outputs = [side.values[index] for index in side.outputs]
    return listing([f"{value.name} ({value.dtype}, {list(value.shape)})" for value in outputs]) or "no tensor"
