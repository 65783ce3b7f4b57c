"""One side of a comparison: its runs, and their values in the form that pairing needs."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from ...model.accuracy import CallSite
from ...model.comparison import Letter, Place
from ...model.graph import Phase
from ...model.recording import Recording
from ...model.sketches import Sketch, SketchedRun
from ..coarseness import compared_as
from .rows import gap

_NARROW = 4  # Rows of fewer elements are equal by chance.


class Runs:
    """The sketched runs of one capture. `compiled` has only the results, with the user's own backend."""

    def __init__(
        self, recording: Recording, given: SketchedRun, float32: SketchedRun, compiled: SketchedRun | None
    ) -> None:
        self.recording, self.given, self.float32, self.compiled = recording, given, float32, compiled
        self.format = compared_as(recording)


class SideRun:
    """One run of a side: for each value of the side, the same value in that run, if it has it."""

    def __init__(self, side: Side, sketches: Sequence[Sketch | None]) -> None:
        self._side, self.sketches = side, sketches
        self._stacks: dict[bool, np.ndarray] = {}

    def rows(self, phase: Phase) -> np.ndarray:
        """Those of all values, or of their gradients, one after another. NaN stands for missing."""
        is_forward = phase == "forward"
        if is_forward not in self._stacks:
            self._stacks[is_forward] = self._stacked(is_forward)
        return self._stacks[is_forward]

    def _stacked(self, is_forward: bool) -> np.ndarray:
        side = self._side
        stack = np.full((side.starts[-1], side.values[0].rows.shape[1]), np.nan, np.float32)
        for index, sketch in enumerate(self.sketches):
            if sketch is None:
                continue
            rows = sketch.rows if is_forward else sketch.gradient
            if rows is not None and len(rows) == len(side.values[index].rows):
                stack[side.span(index)] = rows
            elif sketch.trains and sketch.is_leaf:  # Backward has not reached it.
                stack[side.span(index)] = 0
        return stack


class Side:
    """`values` are those of the `reference` run.

    Its layers are `wide`, which is that run, `given`, which is the code run eagerly as it was captured, and `final`,
    which has the results as the user gets them. For compiled code these are not the eager ones.
    """

    def __init__(self, letter: Letter, runs: Runs, reference: SketchedRun) -> None:
        self.letter: Letter = letter
        self.runs, self.reference, self.values = runs, reference, reference.values
        self.starts = np.cumsum([0, *(len(value.rows) for value in self.values)])
        self.wide, self.given = SideRun(self, self.values), self.layer(runs.given)
        self.final = self.layer(runs.compiled) if runs.compiled else self.given
        self.outputs = [index for index, value in enumerate(self.values) if value.role == "output"]
        self.leaves = [index for index, value in enumerate(self.values) if value.is_leaf]
        self.changes = {value.name: index for index, value in enumerate(self.values) if value.role == "change"}
        self.input_names = {value.name for value in self.values if value.role == "input"}
        self.from_input, self.from_weights = self._following("input"), self._following("parameter")

    def layer(self, run: SketchedRun) -> SideRun:
        pairs = zip(self.reference.counterparts(run), self.values, strict=True)
        return SideRun(self, [found if found and len(found.rows) == len(own.rows) else None for found, own in pairs])

    def error(self, index: int, layer: SideRun, phase: Phase = "forward") -> float | None:
        """How far a value, or its gradient, is from the reference in another run."""
        return gap(self.wide.rows(phase)[self.span(index)], layer.rows(phase)[self.span(index)])

    def is_changed(self, index: int) -> bool:
        """Whether a change is other than zero in any run."""
        sketches = (layer.sketches[index] for layer in (self.wide, self.given, self.final))
        return any(sketch and sketch.rows.any() for sketch in sketches)

    @cached_property
    def behind_outputs(self) -> set[int]:
        """The values that the outputs were made from."""
        return self.behind(self.outputs, lambda _: False)

    @cached_property
    def used_as_stored(self) -> set[int]:
        """The tensors from outside that a call on an input reads as they are, or through views and casts."""
        values = self.values
        calls = [index for index, value in enumerate(values) if self.from_input[index] and not value.role]
        operands = self.behind(calls, lambda index: not (values[index].moves or values[index].is_leaf))
        return operands.intersection(self.leaves)

    @cached_property
    def read(self) -> set[str]:
        """The names of the tensors from outside that the run has read."""
        return {self.values[index].name for index in self.leaves}

    @cached_property
    def calls(self) -> list[str]:
        return [value.site.call for value in self.values if not (value.role or value.moves)]

    def span(self, index: int) -> slice:
        return slice(self.starts[index], self.starts[index + 1])

    def rows(self, index: int) -> np.ndarray:
        return np.arange(self.starts[index], self.starts[index + 1])

    def grid(self, index: int) -> np.ndarray | None:
        """The positions of a value's rows, in its own shape without the projected axis."""
        value = self.values[index]
        lead = list(value.shape)
        if lead:
            del lead[value.axis]
        return self.rows(index).reshape(lead) if math.prod(lead) == len(value.rows) else None

    def owner(self, row: int) -> int:
        return int(np.searchsorted(self.starts, row, "right")) - 1

    def owners(self, rows: np.ndarray) -> list[int]:
        return (np.unique(np.searchsorted(self.starts, rows, "right")) - 1).tolist()

    def width(self, index: int) -> int:
        value = self.values[index]
        if value.role == "parameter" and len(value.shape) > 2:
            return math.prod(value.shape[1:])
        return value.shape[value.axis] if value.shape else 1

    def is_narrow(self, index: int) -> bool:
        return self.width(index) < _NARROW

    def reads_weights(self, index: int) -> bool:
        return any(self.values[operand].role == "parameter" for operand in self.values[index].operands)

    def dtype(self, index: int) -> str:
        return (self.given.sketches[index] or self.values[index]).dtype

    def place(self, site: CallSite, phase: Phase = "forward") -> Place:
        if site in self._without_line:
            site = site._replace(file=None, line=None)
        return Place(*site, phase, self.letter)

    @cached_property
    def _without_line(self) -> set[CallSite]:
        return {value.site for value in self.values if not value.has_line}

    def behind(self, starts: list[int], stops: Callable[[int], bool]) -> set[int]:
        """These values, and all that they were made from up to where the search `stops`."""
        return reached(starts, lambda index: self.values[index].operands, stops)

    def _following(self, role: str) -> list[bool]:
        follows: list[bool] = []
        for value in self.values:
            follows.append(value.role == role or any(follows[operand] for operand in value.operands))
        return follows


def reached(starts: list[int], onward: Callable[[int], tuple[int, ...]], stops: Callable[[int], bool]) -> set[int]:
    found, seen = list(starts), set(starts)
    for index in found:
        for other in onward(index):
            if other not in seen:
                seen.add(other)
                if not stops(other):
                    found.append(other)
    return set(found)
