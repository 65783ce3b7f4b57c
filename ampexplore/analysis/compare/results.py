"""Pairs the outputs and the gradients of two sides, and measures how far apart they are."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ...model.dtypes import is_float
from ...model.graph import Phase
from ...model.sketches import SketchedRun
from ..words import listing
from .pairing import Match, Pairing
from .rows import apart, ratio, squares
from .side import Runs, Side

_LEAST_GRADIENT = 0.01  # Of a typical one. A smaller gradient may be nothing but noise, as that of a key's bias is.


@dataclass(slots=True, eq=False)
class Result:
    """An output or a gradient: its `values` and their paired `rows`, on side a and on side b.

    `floor` is the least squared size that a gap is relative to.
    """

    name: str
    phase: Phase
    values: tuple[list[int], list[int]]
    rows: tuple[np.ndarray, np.ndarray]
    elements: int
    is_float: bool = True
    floor: float = 0.0


class Matching:
    """Two sides, paired by one kind of reference run."""

    def __init__(self, runs: tuple[Runs, Runs], references: tuple[SketchedRun, SketchedRun], tolerance: float) -> None:
        self.sides = Side("a", runs[0], references[0]), Side("b", runs[1], references[1])
        self.pair_within(tolerance)
        self.outputs = self._pair_outputs()

    def pair_within(self, tolerance: float) -> None:
        a, b = self.sides
        self.pairings = Pairing(a, b, tolerance), Pairing(b, a, tolerance)

    @cached_property
    def gradients(self) -> list[Result]:
        """Of weights and inputs that train on both sides. A made-up loss is the same only for outputs of one shape."""
        a, b = self.sides
        if not all(side.runs.recording.settings.mode == "train" for side in self.sides):
            return []
        shapes = [[s.values[i].shape for i in s.outputs if is_float(s.values[i].dtype)] for s in self.sides]
        made_up = [side.runs.recording.made_up_loss for side in self.sides]
        if any(made_up) and (shapes[0] != shapes[1] or not all(made_up)):
            return []
        agree = all(self.wide_gap(result) <= self.pairings[0].tolerance for result in self.outputs)
        found: list[Result] = []
        for pairing in self.pairings:
            done = {index for result in found for index in result.values[pairing.x is b]}
            for index, match in pairing.leaves.items():
                value = pairing.x.values[index]
                # Where other weights give the same outputs, as after folding, their gradients mean other things.
                if index not in done and value.name and (pairing.agrees(index, match) or not agree):
                    result = self.result(pairing, index, match, f"the gradient of {value.name}", "backward")
                    if value.trains and all(pairing.y.values[i].trains for i in result.values[pairing.y is b]):
                        found.append(result)
        sizes = sorted(squares(a.backward.wide[result.rows[0]]) / max(result.elements, 1) for result in found)
        for result in found:
            result.floor = _LEAST_GRADIENT**2 * sizes[len(sizes) // 2] * result.elements
        return found

    @cached_property
    def all_gradients(self) -> list[Result]:
        """As one vector, if there are any."""
        if not (parts := self.gradients):
            return []
        a, b = ([index for part in parts for index in part.values[side]] for side in (0, 1))
        rows_a, rows_b = (np.concatenate([part.rows[side] for part in parts]) for side in (0, 1))
        return [Result("the gradients", "backward", (a, b), (rows_a, rows_b), sum(part.elements for part in parts))]

    def gap(self, result: Result) -> float:
        """As the code ran."""
        if not result.is_float:
            return self._between(result, *(side.final(result.phase) for side in self.sides))
        parts = self.gradients if result in self.all_gradients else [result]
        difference, size = self.sums(parts)
        return ratio(difference, max(size, result.floor))

    def eager_gap(self, result: Result) -> float:
        return self._between(result, *(side.layers(result.phase).given for side in self.sides))

    def wide_gap(self, result: Result) -> float:
        return self._between(result, *(side.layers(result.phase).wide for side in self.sides))

    def errors(self, result: Result, stacks: list[np.ndarray] | None = None) -> list[float]:
        """Of each side from its own reference."""
        found = []
        for number, (side, rows) in enumerate(zip(self.sides, result.rows, strict=True)):
            mine = (stacks[number] if stacks else side.final(result.phase))[rows]
            found.append(_relative(side.layers(result.phase).wide[rows], mine, result.floor))
        return found

    def sums(self, results: list[Result]) -> tuple[float, float]:
        """The squares of the difference and of side a. They are exact where both tensors are at hand."""
        parts = [self._exact(result) or self._estimated(result) for result in results]
        return sum(part[0] for part in parts), sum(part[1] for part in parts) or sum(part[0] for part in parts)

    def is_identical(self, result: Result) -> bool:
        if exact := self._exact(result):
            return not exact[0]
        digests = [[(x := s.results[i]) and x.digest for i in own] for s, own in self.of(result)]
        return digests[0] == digests[1] if all(digests[0]) else not self._estimated(result)[0]

    def is_estimated(self, result: Result) -> bool:
        return self._exact(result) is None

    def of(self, result: Result) -> Iterator[tuple[Side, list[int]]]:
        return zip(self.sides, result.values, strict=True)

    def unpaired(self, side: Side, results: list[Result], among: list[int]) -> list[str]:
        paired = {index for result in results for index in result.values[side.letter == "b"]}
        return [side.values[index].name for index in among if index not in paired]

    def _exact(self, result: Result) -> tuple[float, float] | None:
        a, b = self.sides
        if len(result.values[0]) + len(result.values[1]) > 2:
            return None
        return a.runs.distance(b.runs, a.values[result.values[0][0]], b.values[result.values[1][0]])

    def _estimated(self, result: Result) -> tuple[float, float]:
        x, y = (side.final(result.phase)[rows] for side, rows in zip(self.sides, result.rows, strict=True))
        difference = apart(x, y)
        return math.inf if difference is None else difference, squares(x)

    def _between(self, result: Result, x: np.ndarray, y: np.ndarray) -> float:
        return _relative(x[result.rows[0]], y[result.rows[1]], result.floor)

    def result(self, pairing: Pairing, index: int, match: Match, name: str, phase: Phase) -> Result:
        value, y = pairing.x.values[index], pairing.y
        others = np.unique(np.searchsorted(y.starts, match.rows, "right") - 1).tolist() or [match.other]
        values, rows = ([index], others), (pairing.x.rows(index), match.rows)
        if y.letter == "a":
            values, rows = (values[1], values[0]), (rows[1], rows[0])
        return Result(name, phase, values, rows, math.prod(value.shape), is_float(value.dtype))

    def _pair_outputs(self) -> list[Result]:
        """By name where the names tell, then the nearest of a shape that fits, then as parts or joined."""
        found: list[Result] = []
        free = [side.outputs.copy() for side in self.sides]

        def pair(pairing: Pairing, index: int, match: Match) -> None:
            result = self.result(pairing, index, match, pairing.x.values[index].name, "forward")
            if all(set(own) <= set(left) for own, left in zip(result.values, free, strict=True)):
                found.append(result)
                for own, left in zip(result.values, free, strict=True):
                    left[:] = [other for other in left if other not in own]

        a, b = self.sides
        names = [{side.values[index].name for index in side.outputs} for side in self.sides]
        options = [
            (not _same_name(a.values[i].name, b.values[j].name, names), self.pairings[0].gap(i, match) or 0.0, i, j)
            for i in a.outputs
            for j in b.outputs
            if _may_pair(a, i, b, j, names) and (match := self.pairings[0].same_shape(i, j))
        ]
        for *_, index, other in sorted(options):
            pair(self.pairings[0], index, Match(other, b.rows(other)))
        for pairing, mine, theirs in zip(self.pairings, free, reversed(free), strict=True):
            for index in mine.copy():
                alike = [other for other in theirs if _may_pair(pairing.x, index, pairing.y, other, names)]
                lists: dict[str, list[int]] = defaultdict(list)
                for other in alike:
                    lists[re.sub(r"\[\d+\]", "", pairing.y.values[other].name, count=1)].append(other)
                groups = [group for group in lists.values() if len(group) > 1] + [[other] for other in alike]
                _ = groups and pairing.twins  # Finding them shows which part of a batch is meant.
                fits = (pairing.joined(index, g) if len(g) > 1 else pairing.part_of(index, g[0]) for g in groups)
                if match := next(filter(None, fits), None):
                    pair(pairing, index, match)
        left = [{side.values[index].name for index in own} for side, own in zip(self.sides, free, strict=True)]
        if not found or any(_same_name(name, name, names) for name in left[0] & left[1]):
            raise ValueError(
                f"The outputs cannot be matched: a returns {_described(a)}, and b returns {_described(b)}. "
                "Wrap one side in a function that returns the same values in the same shapes as the other."
            )
        return sorted(found, key=lambda result: result.values[0])


def _relative(x: np.ndarray, y: np.ndarray, floor: float) -> float:
    difference = apart(x, y)
    return math.inf if difference is None else ratio(difference, max(squares(x), floor) or squares(y))


def _same_name(one: str, two: str, names: list[set[str]]) -> bool:
    """A position in a tuple is a name only if both tuples are as long."""
    return one == two and (names[0] == names[1] or not re.search(r"\[\d+\]", one))


def _may_pair(x: Side, index: int, y: Side, other: int, names: list[set[str]]) -> bool:
    one, two = x.values[index], y.values[other]
    has_namesake = any(_same_name(name, name, names) for name in {one.name, two.name} & names[0] & names[1])
    return is_float(one.dtype) == is_float(two.dtype) and (one.name == two.name or not has_namesake)


def _described(side: Side) -> str:
    outputs = [side.values[index] for index in side.outputs]
    return listing([f"{value.name} ({value.dtype}, {list(value.shape)})" for value in outputs]) or "no tensor"
