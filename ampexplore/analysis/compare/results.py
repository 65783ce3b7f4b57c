"""Pairs the results of two sides, which are outputs, gradients and changes of state, and measures their gaps."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ...model.deviation import ResultKind
from ...model.dtypes import is_float
from ...model.graph import Phase
from ...model.sketches import GRAD, SketchedRun
from ...model.thresholds import LEAST_OF_TYPICAL
from .computed_weights import holds_computed_weight, lookalikes
from .outputs import is_whole, pair_outputs
from .pairing import Match, Pairing, work_of
from .rows import apart, ratio, squares
from .side import Runs, Side, SideRun


@dataclass(slots=True, eq=False)
class PairedResult:
    """Its `values` and their paired `rows`, on side a and on side b.

    - `is_whole`: it is all of one tensor on each side. `is_part`: it is only some rows of one side's tensor.
    - `has_other_shape`: the two tensors should have had one shape.
    - `trains`: it is a change that follows from gradients.
    - `floor`: the least squared size that a gap is relative to.
    - `parts`: the single gradients, if it is all of them together.
    """

    kind: ResultKind
    name: str
    values: tuple[list[int], list[int]]
    rows: tuple[np.ndarray, np.ndarray]
    elements: int
    is_float: bool = True
    is_whole: bool = False
    is_part: bool = False
    has_other_shape: bool = False
    trains: bool = False
    floor: float = 0.0
    parts: list[PairedResult] = field(default_factory=list)

    @property
    def is_left(self) -> bool:
        """Whether it is what a step leaves in the `.grad` of a weight."""
        return self.kind == "change" and self.name.endswith(GRAD)

    @property
    def phase(self) -> Phase:
        return "backward" if self.kind in ("gradient", "gradients") else "forward"


class _Sums(NamedTuple):
    """The squares of a difference, and of what it is relative to."""

    difference: float
    size: float
    is_exact: bool


_End = tuple[int, SideRun]  # A run, with the number of its side.


class Matching:
    """Two sides, paired by one kind of reference run. A gap is exact wherever both tensors have been kept."""

    def __init__(self, runs: tuple[Runs, Runs], references: tuple[SketchedRun, SketchedRun], tolerance: float) -> None:
        self.sides = Side("a", runs[0], references[0]), Side("b", runs[1], references[1])
        self._measured: dict[tuple[PairedResult, _End, _End], _Sums] = {}
        self.pair_within(tolerance)
        outputs = [self.result("output", *paired) for paired in pair_outputs(self.pairings)]
        self.outputs = sorted(outputs, key=lambda result: result.values[0])
        for result in self.outputs:
            result.has_other_shape = result.is_part and self._work_alike()

    def pair_within(self, tolerance: float) -> None:
        a, b = self.sides
        self.pairings = Pairing(a, b, tolerance), Pairing(b, a, tolerance)
        self.lookalikes = lookalikes(self.pairings)

    @property
    def results(self) -> list[PairedResult]:
        return self.outputs + self.gradients + self.changes

    @property
    def worst_output(self) -> PairedResult:
        """Integers count only where there is nothing else, since rounding flips close choices."""
        return max([result for result in self.outputs if result.is_float] or self.outputs, key=self.gap)

    @cached_property
    def gradients(self) -> list[PairedResult]:
        """As backward makes them, unless the code undoes their difference, as by dividing them and not the loss."""
        made, left, tolerance = self.made_gradients, self.left_gradients, self.pairings[0].tolerance
        is_eager = not any(side.runs.compiled for side in self.sides)  # Of compiled code, `.grad` is the eager run's.
        if made and left and is_eager and self.wide_gap(pooled(left)) <= tolerance < self.wide_gap(pooled(made)):
            names = {self.sides[0].values[result.values[0][0]].name.removesuffix(GRAD) for result in left}
            return [result for result in made if self.sides[0].values[result.values[0][0]].name not in names]
        return made

    @property
    def left_gradients(self) -> list[PairedResult]:
        return [result for result in self.changes if result.is_left]

    @property
    def grad_error(self) -> float | None:
        """Of all gradients together: as backward makes them or as the step leaves them, whichever is further apart."""
        return max((self.gap(pooled(parts)) for parts in (self.gradients, self.left_gradients) if parts), default=None)

    @cached_property
    def made_gradients(self) -> list[PairedResult]:
        """Of weights and inputs that train on both sides. A made-up loss is the same only for outputs of one shape."""
        if not all(side.runs.recording.settings.mode == "train" for side in self.sides):
            return []
        shapes = [[s.values[i].shape for i in s.outputs if is_float(s.values[i].dtype)] for s in self.sides]
        made_up = [side.runs.recording.made_up_loss for side in self.sides]
        if any(made_up) and (shapes[0] != shapes[1] or not all(made_up)):
            return []
        found: list[PairedResult] = []
        for number, pairing in enumerate(self.pairings):
            done = {index for result in found for index in result.values[number]}
            for index, match in pairing.leaves.items():
                value = pairing.x.values[index]
                if index not in done and value.name and self._mean_the_same(pairing, index, match):
                    result = self.result("gradient", pairing, index, match)
                    if value.trains and all(pairing.y.values[i].trains for i in result.values[1 - number]):
                        found.append(result)
        self._set_floors(found)
        return found

    @cached_property
    def all_gradients(self) -> list[PairedResult]:
        """As one vector, if there are any."""
        return [pooled(self.gradients)] if self.gradients else []

    @cached_property
    def changes(self) -> list[PairedResult]:
        """Of the weights, buffers, optimizer state and `.grad` that both sides have, and that either changes."""
        a, b = self.sides
        found, by_key = [], defaultdict(list)
        for index, other in self._paired_state():
            match = self.pairings[0].same_shape(index, other)
            if not (a.is_changed(index) or b.is_changed(other)) or self._is_scratch(index, other, match):
                continue
            result = self.result("change", self.pairings[0], index, match or Match(other, b.rows(other)))
            result.has_other_shape = match is None
            result.trains = a.values[index].trains or b.values[other].trains
            if result.is_left and not self._tells_more(result):
                continue
            found.append(result)
            if result.trains:
                by_key[a.values[index].name.rpartition(" of ")[0], result.is_left].append(result)
        for alike in by_key.values():
            self._set_floors(alike)
        return found

    def gap(self, result: PairedResult) -> float:
        """As the code ran."""
        return self._between(result, *((number, side.final) for number, side in enumerate(self.sides)))

    def eager_gap(self, result: PairedResult) -> float:
        return self._between(result, *((number, side.given) for number, side in enumerate(self.sides)))

    def wide_gap(self, result: PairedResult) -> float:
        return self._between(result, *((number, side.wide) for number, side in enumerate(self.sides)))

    def errors(self, result: PairedResult, layers: list[SideRun] | None = None) -> list[float]:
        """Of each side from its own reference: as the code ran, or in these other runs."""
        layers = layers or [side.final for side in self.sides]
        return [self._between(result, (n, side.wide), (n, layers[n])) for n, side in enumerate(self.sides)]

    def squared_difference(self, result: PairedResult) -> float:
        return self._final_sums(result).difference

    def is_identical(self, result: PairedResult) -> bool:
        sums = self._final_sums(result)
        if result.has_other_shape or sums.is_exact:
            return not (result.has_other_shape or sums.difference)
        sketches = [side.final.sketches[own[0]] for side, own in self.of(result)]
        digests = [sketch.digest if sketch else "" for sketch in sketches]
        return digests[0] == digests[1] if result.is_whole and all(digests) else not sums.difference

    def is_estimated(self, result: PairedResult) -> bool:
        return not self._final_sums(result).is_exact

    def of(self, result: PairedResult) -> Iterator[tuple[Side, list[int]]]:
        return zip(self.sides, result.values, strict=True)

    def unpaired(self, side: Side, results: list[PairedResult], among: list[int]) -> list[str]:
        paired = {index for result in results for index in result.values[side.letter == "b"]}
        return [side.values[index].name for index in among if index not in paired]

    def result(self, kind: ResultKind, pairing: Pairing, index: int, match: Match) -> PairedResult:
        value, y = pairing.x.values[index], pairing.y
        others = y.owners(match.rows) or [match.other]
        values, rows = ([index], others), (pairing.x.rows(index), match.rows)
        if y.letter == "a":
            values, rows = (values[1], values[0]), (rows[1], rows[0])
        name = f"the {kind} of {value.name}"
        if value.name.endswith(GRAD):
            name = value.name
        if kind == "output":
            name = value.name or f"the result of `{value.site.call}`"
        result = PairedResult(
            kind, name, values, rows, math.prod(value.shape), is_float(value.dtype), is_whole(y, match)
        )
        result.is_part = len(others) == 1 and len(match.rows) < len(y.values[others[0]].rows)
        return result

    def _work_alike(self) -> bool:
        """Whether both sides run on the same rows in as many calls, unlike a padded batch or decoding."""
        return work_of(self.sides[0]) == work_of(self.sides[1])

    def _mean_the_same(self, pairing: Pairing, index: int, match: Match) -> bool:
        """Whether the gradients and changes of two paired weights can be compared.

        They cannot if the weights only look alike, or if they differ and still give the same outputs, as after folding.
        """
        if index in self.lookalikes[pairing.x.letter]:
            return False
        return pairing.agrees(index, match) or not self._outputs_agree

    @cached_property
    def _outputs_agree(self) -> bool:
        return all(self.wide_gap(result) <= self.pairings[0].tolerance for result in self.outputs)

    def _paired_state(self) -> Iterator[tuple[int, int]]:
        """The changes of a and of b. They go by name, or by the name that the tensor has on the other side."""
        (a, b), pairing = self.sides, self.pairings[0]
        renamed: dict[str, str] = {}
        for index, match in pairing.leaves.items():
            mine, theirs = a.values[index], b.values[match.other]
            if mine.role == "parameter" and not self._mean_the_same(pairing, index, match):
                renamed[mine.name] = ""
            elif mine.role == theirs.role and is_whole(b, match):
                renamed[mine.name] = theirs.name
        for name, index in a.changes.items():
            key, of, stored = name.rpartition(" of ")
            weight, ending = stored.removesuffix(GRAD), GRAD * stored.endswith(GRAD)
            if (other := b.changes.get(key + of + renamed.get(weight, weight) + ending)) is not None:
                yield index, other

    def _tells_more(self, left: PairedResult) -> bool:
        """Whether a side has edited this `.grad`, and none has used it up in an update of the weight."""
        for side, (own,) in self.of(left):
            weight = side.changes.get(side.values[own].name.removesuffix(GRAD))
            if weight is not None and side.is_changed(weight) and not side.is_changed(own):
                return False
        return any(side.values[own].site.call for side, (own,) in self.of(left))

    def _is_scratch(self, index: int, other: int, match: Match | None) -> bool:
        """Whether this is a cache: the outputs are made from what was written, and the other side works without it."""
        ends = list(zip(self.sides, (index, other), strict=True))
        if not any(side.behind_outputs.intersection(side.values[own].operands) for side, own in ends):
            return False
        if any(holds_computed_weight(side, own) for side, own in ends):
            return True
        if match is None or any(pairing.has_extra_rows for pairing in self.pairings):
            return True
        untouched = [(side, side.values[own].name) for side, own in ends if not side.is_changed(own)]
        # An op in place on an input is only another way to the output.
        return any(name not in side.read or name in side.input_names for side, name in untouched)

    def _set_floors(self, results: list[PairedResult]) -> None:
        """One that is far below the others of its kind may be nothing but noise, as the gradient of a key's bias is."""
        wide = self.sides[0].wide
        sizes = [squares(wide.rows(result.phase)[result.rows[0]]) / max(result.elements, 1) for result in results]
        typical = statistics.median_high(sizes or [0.0])
        for result in results:
            result.floor = LEAST_OF_TYPICAL**2 * typical * result.elements

    def _between(self, result: PairedResult, one: _End, two: _End) -> float:
        if result.has_other_shape and one[0] != two[0]:
            return math.inf
        difference, size, _ = self._sums(result, one, two)
        return ratio(difference, max(size, result.floor) or difference)

    def _final_sums(self, result: PairedResult) -> _Sums:
        return self._sums(result, (0, self.sides[0].final), (1, self.sides[1].final))

    def _sums(self, result: PairedResult, one: _End, two: _End) -> _Sums:
        if result.parts:
            differences, sizes, are_exact = zip(*(self._sums(part, one, two) for part in result.parts), strict=True)
            return _Sums(sum(differences), sum(sizes), all(are_exact))
        if (result, one, two) not in self._measured:
            self._measured[result, one, two] = _measure(result, one, two)
        return self._measured[result, one, two]


def first_kind(results: list[PairedResult]) -> list[PairedResult]:
    """The outputs among some results, or else the gradients, or else the changes.

    Gradients must differ where outputs do, and changes where gradients do, so the first kind is nearest to the cause.
    """
    for kinds in (("output",), ("gradient", "gradients"), ("change",)):
        if found := [result for result in results if result.kind in kinds]:
            return found
    return []


def pooled(parts: list[PairedResult]) -> PairedResult:
    """Gradients as one vector."""
    a, b = ([index for part in parts for index in part.values[side]] for side in (0, 1))
    rows_a, rows_b = (np.concatenate([part.rows[side] for part in parts]) for side in (0, 1))
    elements = sum(part.elements for part in parts)
    return PairedResult("gradients", "the gradients", (a, b), (rows_a, rows_b), elements, parts=parts)


def _measure(result: PairedResult, one: _End, two: _End) -> _Sums:
    x, y = (layer.sketches[result.values[number][0]] for number, layer in (one, two))
    if result.is_whole and x and y:
        if x.whole and y.whole and math.prod(x.shape) == math.prod(y.shape):
            squared_difference, size = x.whole.sums_with(y.whole)
            return _Sums(squared_difference, size, is_exact=True)
        if x.pattern and y.pattern and x.pattern != y.pattern:
            return _Sums(math.inf, squares(x.rows), is_exact=False)
    mine, theirs = (layer.rows(result.phase)[result.rows[number]] for number, layer in (one, two))
    difference = apart(mine, theirs) if mine.shape == theirs.shape else None
    return _Sums(math.inf if difference is None else difference, squares(mine), is_exact=False)
