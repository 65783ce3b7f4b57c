"""Finds for each value of one side its counterpart on the other: by module and call, or else by its numbers."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ...model.dtypes import is_float
from ...model.graph import Phase
from .rows import Pool, agree, gap
from .side import Side


class Match(NamedTuple):
    """A value of the other side, and for each row of this one the position of its counterpart there."""

    other: int
    rows: np.ndarray


class Pairing:
    """From side `x` to side `y`. Two values agree if their reference runs are within `tolerance`.

    - `leaves`: weights and inputs, by name, or else by their numbers.
    - `twins`: values that have the same place in the code, whether or not they agree. A value's twin may be several
      calls joined, as in decoding, or a part of one, as in a padded batch.
    """

    def __init__(self, x: Side, y: Side, tolerance: float) -> None:
        self.x, self.y, self.tolerance = x, y, tolerance
        self._parts: dict[Hashable, np.ndarray] = {}
        self._pools: dict[Phase, Pool] = {}
        self._found: dict[tuple[int, Phase], np.ndarray] = {}
        self._twins: dict[int, Match] | None = None
        self.leaves = self._pair_leaves()

    def gap(self, index: int, match: Match, phase: Phase = "forward") -> float | None:
        return gap(self.x.wide.rows(phase)[self.x.span(index)], self.y.wide.rows(phase)[match.rows])

    def agrees(self, index: int, match: Match | None, phase: Phase = "forward") -> bool:
        found = match and self.gap(index, match, phase)
        return found is not None and found <= self.tolerance

    def counterpart(self, index: int, phase: Phase = "forward") -> Match | None:
        """One that agrees, wherever it is."""
        if self.agrees(index, twin := self.twins.get(index), phase):
            return twin
        rows = self._search(index, phase)
        if len(rows) and (rows >= 0).all():
            match = Match(self.y.owner(rows[len(rows) // 2]), rows)
            return match if self.agrees(index, match, phase) else None
        return None

    def is_matched(self, index: int, phase: Phase = "forward") -> bool:
        if self.counterpart(index, phase):
            return True
        rows = self.x.wide.rows(phase)[self.x.span(index)]
        return not len(rows) or (self.has_extra_rows and bool(rows[self._search(index, phase) >= 0].any()))

    @cached_property
    def has_extra_rows(self) -> bool:
        """As a padded batch has, beside one of its sequences. Shards that each work on all the rows have none."""
        mine, theirs = work_of(self.x), work_of(self.y)
        return sum(mine) > sum(theirs) > 0 and set(mine) != {sum(theirs)}

    def same_shape(self, index: int, other: int) -> Match | None:
        """Dimensions of size one and the grouping of rows do not matter."""
        x, y = self.x, self.y
        one, two = x.values[index], y.values[other]
        fits = math.prod(one.shape) == math.prod(two.shape) and x.width(index) == y.width(other)
        fits = fits or [n for n in one.shape if n != 1] == [n for n in two.shape if n != 1]
        return Match(other, y.rows(other)) if fits and len(one.rows) == len(two.rows) else None

    def joined(self, index: int, others: list[int]) -> Match | None:
        """Several values, joined along the one axis on which their sizes add up."""
        grid, grids = self.x.grid(index), [self.y.grid(other) for other in others]
        parts = [part for part in grids if part is not None and self.y.width(others[0]) == self.x.width(index)]
        if grid is None or len(parts) < len(grids) or sum(part.size for part in parts) != grid.size:
            return None
        options = []
        for axis in range(grid.ndim):
            rest = grid.shape[:axis] + grid.shape[axis + 1 :]
            if all(p.ndim == grid.ndim and p.shape[:axis] + p.shape[axis + 1 :] == rest for p in parts):
                options.append(np.concatenate(parts, axis))
            elif all(part.shape == rest for part in parts):
                options.append(np.stack(parts, axis))
        matches = [Match(others[0], option.ravel()) for option in options]
        return min(matches, key=lambda match: self.gap(index, match) or 0.0, default=None)

    def part_of(self, index: int, other: int) -> Match | None:
        """The rows of a larger value. Where they disagree, those that an earlier pair of such shapes had."""
        grid, larger = self.x.grid(index), self.y.grid(other)
        if grid is None or larger is None or grid.size >= larger.size or self.x.width(index) != self.y.width(other):
            return None
        if not self.x.is_narrow(index):
            rows = Pool(self.y.wide.rows("forward"), larger.ravel()).find(self.x.values[index].rows, self.tolerance)
            if (rows >= 0).all():
                # Equal tokens give equal rows at first, and then it is open which of them is meant.
                if len(np.unique(rows)) == len(rows):
                    self._parts[grid.shape, larger.shape] = rows - self.y.starts[other]
                return Match(other, rows)
        known = self._parts.get((grid.shape, larger.shape))
        return None if known is None else Match(other, known + self.y.starts[other])

    @property
    def twins(self) -> dict[int, Match]:
        return self.pair_twins()

    def pair_twins(self) -> dict[int, Match]:
        """Pair the twins, unless that has been done. It also shows `part_of` which part of a batch is meant."""
        if self._twins is None:
            self._twins = self._by_place_in_code()
        return self._twins

    def _by_place_in_code(self) -> dict[int, Match]:
        twins = dict(self.leaves)
        renamed = {
            self.y.values[match.other].site.module: self.x.values[index].site.module
            for index, match in self.leaves.items()
            if self.x.values[index].role == "parameter" and self.same_shape(index, match.other)
        }
        mine = _series(self.x, {})
        modules = {value.site.module for value in self.x.values}
        theirs = _series(self.y, {old: new for old, new in renamed.items() if old not in modules})
        work = [
            (index, theirs[key][position :: len(indices)])
            for key, indices in mine.items()
            if key in theirs and len(theirs[key]) % len(indices) == 0
            for position, index in enumerate(indices)
        ]
        for index, others in sorted(work):
            if match := self.fitting(index, others):
                twins[index] = match
        return twins

    def fitting(self, index: int, others: list[int]) -> Match | None:
        if len(others) > 1:
            return self.joined(index, others) or self.same_shape(index, others[-1])
        return self.same_shape(index, others[0]) or self.part_of(index, others[0])

    def _search(self, index: int, phase: Phase) -> np.ndarray:
        if (index, phase) not in self._found:
            if phase not in self._pools:
                self._pools[phase] = Pool(self.y.wide.rows(phase), self._rows_to_search())
            rows = self.x.wide.rows(phase)[self.x.span(index)]
            is_telling = not self.x.is_narrow(index)
            found = self._pools[phase].find(rows, self.tolerance) if is_telling else np.full(len(rows), -1)
            self._found[index, phase] = found
        return self._found[index, phase]

    def _rows_to_search(self) -> np.ndarray:
        """Changes come last, and are no counterpart of any other value."""
        return np.arange(self.y.starts[min(self.y.changes.values(), default=-1)])

    def _pair_leaves(self) -> dict[int, Match]:
        """Each step sees only the weights and inputs that the earlier ones have left."""
        pairs = self._leaves_by_name()
        pairs |= self._leaves_by_numbers(pairs)
        pairs |= self._weights_by_rows(pairs)
        return pairs

    def _leaves_by_name(self) -> dict[int, Match]:
        x, y = self.x, self.y
        named = {y.values[other].name: other for other in y.leaves if y.values[other].name}
        pairs = {}
        for index in x.leaves:
            other = named.get(x.values[index].name)
            if other is not None and (match := self.same_shape(index, other)):
                pairs[index] = match
        return pairs

    def _leaves_by_numbers(self, paired: dict[int, Match]) -> dict[int, Match]:
        """In the order of their use, since new norms all have the same ones and zeros."""
        x, y = self.x, self.y
        taken = {match.other for match in paired.values()}
        free: dict[Hashable, list[int]] = defaultdict(list)
        for other in y.leaves:
            if other not in taken:
                free[math.prod(y.values[other].shape), len(y.values[other].rows)].append(other)
        pairs = {}
        for index in x.leaves:
            if index in paired:
                continue
            value = x.values[index]
            of_its_size = free[math.prod(value.shape), len(value.rows)]
            for other in of_its_size:
                if agree(value.rows, y.values[other].rows, self.tolerance):
                    pairs[index] = Match(other, y.rows(other))
                    of_its_size.remove(other)
                    break
        return pairs

    def _weights_by_rows(self, paired: dict[int, Match]) -> dict[int, Match]:
        """The weights that are fused from several of the other side's, or split off from one."""
        x, y = self.x, self.y
        theirs = [y.rows(other) for other in y.leaves if y.values[other].role == "parameter"]
        unpaired = [index for index in x.leaves if index not in paired and x.values[index].role == "parameter"]
        matrices = [index for index in unpaired if len(x.values[index].rows) > 1]
        if not (matrices and theirs):
            return {}
        pool = Pool(y.wide.rows("forward"), np.concatenate(theirs))
        pairs = {}
        for index in matrices:
            rows = pool.find(x.values[index].rows, self.tolerance)
            if (rows >= 0).all():
                pairs[index] = Match(y.owner(rows[0]), rows)
        return pairs


def _series(side: Side, renamed: dict[str, str]) -> dict[Hashable, list[int]]:
    """The values of each call site. A site is known by its order in its module, since files and lines may differ."""
    lines: dict[Hashable, dict[Hashable, int]] = defaultdict(dict)
    series: dict[Hashable, list[int]] = defaultdict(list)
    for index, value in enumerate(side.values):
        if not value.role:
            call = renamed.get(value.site.module, value.site.module), value.site.call
            series[call, lines[call].setdefault(value.site, len(lines[call]))].append(index)
    return series


def work_of(side: Side) -> list[int]:
    """The rows that the first layer gives, in each of its calls."""
    layers = [
        index
        for index, value in enumerate(side.values)
        if side.from_input[index] and side.reads_weights(index) and is_float(value.dtype) and not value.role
    ]
    calls = [index for index in layers if side.values[index].site == side.values[layers[0]].site]
    return [math.prod(side.values[index].shape) // max(side.width(index), 1) for index in calls]
