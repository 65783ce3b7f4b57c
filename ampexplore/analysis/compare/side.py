"""One side of a comparison: what can be asked of it, and its values in the form that pairing needs."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ...model.accuracy import CallSite
from ...model.comparison import Letter, Place
from ...model.graph import Phase
from ...model.miscompilation import Miscompilation
from ...model.recording import Recording, Source
from ...model.sketches import Sketch, SketchedRun
from .limits import format_of

_NARROW = 4  # Rows of fewer elements are equal by chance.


class Culprit(NamedTuple):
    """A line's `share` of the outputs' error, and the error that is `left` with it in float32 if that could be run."""

    site: CallSite
    share: float
    left: float | None


class Runs:
    """The runs of one capture. A file has only these; a live capture can make further ones."""

    is_live = False
    given: SketchedRun
    float32: SketchedRun
    compiled: SketchedRun | None

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.sources: dict[str, Source] = recording.sources
        self.notes: list[str] = []

    def float64(self) -> SketchedRun | None:
        raise NotImplementedError

    def distance(self, other: Runs, mine: Sketch, theirs: Sketch) -> tuple[float, float] | None:
        """The exact squares of the difference and of my own, for two outputs or the gradients of two leaves."""
        return None

    def sensitivity(self, dtype: str) -> float | None:
        """How far the outputs move when the weights are disturbed as much as rounding to `dtype` would."""
        return None

    def culprit(self) -> Culprit | None:
        return None

    def miscompilation(self, is_suspected: bool) -> Miscompilation | None:
        return None

    @cached_property
    def format(self) -> str:
        return format_of(self.recording)


class Layers(NamedTuple):
    """All rows of a side, one value after another: in its reference run, and as it ran. NaN stands for missing."""

    wide: np.ndarray
    given: np.ndarray


class Side:
    """`values` are those of the `reference` run, and `given` has for each the same value as the code ran."""

    def __init__(self, letter: Letter, runs: Runs, reference: SketchedRun) -> None:
        self.letter: Letter = letter
        self.runs, self.reference, self.values = runs, reference, reference.values
        self.given = self.aligned(runs.given)
        self.results = self.aligned(runs.compiled) if runs.compiled else self.given
        self.starts = np.cumsum([0, *(len(value.rows) for value in self.values)])
        self.outputs = [index for index, value in enumerate(self.values) if value.role == "output"]
        self.leaves = [index for index, value in enumerate(self.values) if value.is_leaf]
        self.from_input, self.from_weights = self._following("input"), self._following("parameter")

    def aligned(self, run: SketchedRun) -> list[Sketch | None]:
        found = self.reference.counterparts(run)
        return [x if x and len(x.rows) == len(own.rows) else None for x, own in zip(found, self.values, strict=True)]

    @cached_property
    def forward(self) -> Layers:
        return Layers(self.stacked(self.values, "rows"), self.stacked(self.given, "rows"))

    @cached_property
    def backward(self) -> Layers:
        return Layers(self.stacked(self.values, "gradient"), self.stacked(self.given, "gradient"))

    def layers(self, phase: Phase) -> Layers:
        return self.forward if phase == "forward" else self.backward

    def final(self, phase: Phase) -> np.ndarray:
        """The rows of the results as the user gets them, which for compiled code are not the eager ones."""
        return self.layers(phase).given if self.results is self.given else self._compiled[phase]

    @cached_property
    def _compiled(self) -> dict[str, np.ndarray]:
        return {"forward": self.stacked(self.results, "rows"), "backward": self.stacked(self.results, "gradient")}

    def stacked(self, sketches: list[Sketch] | list[Sketch | None], kind: str) -> np.ndarray:
        stack = np.full((self.starts[-1], self.values[0].rows.shape[1]), np.nan, np.float32)
        for index, sketch in enumerate(sketches):
            if sketch and (rows := getattr(sketch, kind)) is not None and len(rows) == len(self.values[index].rows):
                stack[self.span(index)] = rows
            elif sketch and sketch.trains:  # Backward has not reached it.
                stack[self.span(index)] = 0
        return stack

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
        return (self.given[index] or self.values[index]).dtype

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
