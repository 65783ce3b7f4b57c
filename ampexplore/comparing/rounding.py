"""Judges the gap between two sides that compute the same. It comes from rounding, or from the compiler.

A result is suspect if its gap is larger than rounding explains. A compiled side is examined first. Then each suspect
result is judged on the side that is further from its own reference run, as `diagnose` would judge it. It is a
difference in precision if the search finds a line that causes it, or if it is beyond doubt without one. If no result
is, the verdict is "rounding".
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from ..analysis import verdict
from ..analysis.compare import limits, origins, sentences
from ..analysis.compare.results import PairedResult, first_kind
from ..analysis.compare.rows import gap
from ..analysis.compare.side import Side
from ..model import thresholds
from ..model.accuracy import CallSite
from ..model.comparison import Compared, Place
from ..model.deviation import Deviation
from ..model.dtypes import HALVES, is_float
from ..model.finding import Trial
from ..model.graph import Phase
from ..model.miscompilation import Miscompilation
from .logic import Logic
from .runs import Witness


class _Flip(NamedTuple):
    """Integers or booleans that rounding has changed: the position of their `value` on one `side`."""

    side: Side
    value: int


class RoundingJudge:
    """`decide` fills in the verdict, the cause and the places of `found`. `fault` is the compiler's, if it has one.

    Each `_blame` method does that for one cause, and gives the verdict's sentence, or None if that is not the cause.
    """

    def __init__(self, found: Compared, witnesses: tuple[Witness, Witness], logic: Logic) -> None:
        self._found = found
        self._witnesses = witnesses
        self._logic = logic
        self._matching = logic.matching
        self._formats = [witness.format for witness in witnesses]
        self._dtype = limits.coarsest(self._formats)
        self._round_alike = limits.are_comparable(self._formats)
        self._allowed_by_judge: dict[PairedResult, float] = {}  # After further runs.
        self.fault: Miscompilation | None = None
        self.remarks: list[str] = []

    def allowed(self, result: PairedResult) -> float:
        """The gap that rounding explains."""
        matching = self._matching
        if self._logic.is_blind:
            return verdict.tolerance(result.kind, self._dtype)
        allowed = limits.explained(result.kind, self._formats, matching.errors(result), result.elements)
        if self._logic.blur:
            allowed += matching.wide_gap(result)
        return max(allowed, self._allowed_by_judge.get(result, 0.0))

    def decide(self) -> str:
        """Fill in `found`, and give the sentence of the verdict."""
        results = self._results()
        self._note_closer_side(results)
        suspects = [result for result in results if self._is_suspect(result)]
        if sentence := self._blame_compiler(has_suspects=bool(suspects)):
            return sentence
        for result in sorted(suspects, key=self._plainest_first):
            if self._comes_with_compiling(result):
                sentence = self._blame_compiler_without_line(result)
            else:
                sentence = self._blame_precision(result)
            if sentence:
                return sentence

        self._found.verdict = "rounding"
        if flip := self._first_flip():
            place = flip.side.place(flip.side.values[flip.value].site)
            self.remarks.append(sentences.flipped(self._found, place))
        reference = None if self._logic.is_blind else self._logic.reference
        return sentences.rounding(self._matching, self.allowed, reference)

    # --- Which results are suspect ---

    def _results(self) -> list[PairedResult]:
        """All that is judged. Where all outputs are choices, such as tokens, their scores are judged too."""
        matching = self._matching
        numbers = [result for result in matching.outputs if result.is_float]
        choices = [result for result in matching.outputs if not result.is_float]
        if not numbers and (scores := self._scores_before_first_flip()):
            numbers = [scores]
        return numbers + choices + matching.all_gradients + matching.gradients + matching.changes

    def _is_suspect(self, result: PairedResult) -> bool:
        apart = self._matching.gap(result)
        if apart == math.inf:
            return True
        is_unexplained = apart > self.allowed(result)
        if self._logic.is_blind:  # Nothing can show a cause, but for a bisection of compiled code.
            return is_unexplained and any(witness.compiled for witness in self._witnesses)
        if not result.is_float:
            return is_unexplained and apart > thresholds.FLIPPED_SHARE
        has_two_formats = len(set(self._formats)) > 1
        is_grave = result.kind == "output" and apart > verdict.tolerance("output", self._dtype)
        return is_unexplained or (has_two_formats and is_grave)

    def _plainest_first(self, result: PairedResult) -> tuple[bool, bool]:
        """A key that sorts outputs first, and within either group what is inf on one side only."""
        return result.kind != "output", self._matching.gap(result) < math.inf

    def _note_closer_side(self, results: list[PairedResult]) -> None:
        """Say which side is closer to its own reference run, in the result with the largest gap."""
        matching = self._matching
        unequal = [result for result in results if result.kind != "gradient" and not matching.is_identical(result)]
        if not unequal or self._logic.blur:
            return
        worst = max(first_kind(unequal), key=matching.gap)
        error_a, error_b = matching.errors(worst)
        if error_a != error_b:
            self._found.closer = "a" if error_a < error_b else "b"
        self.remarks.append(sentences.closer(worst, error_a, error_b, self._logic.reference))

    # --- The compiler ---

    def _blame_compiler(self, has_suspects: bool) -> str | None:
        """Blame the compiler if a compiled side is far from its own eager run. A bisection then gives the line."""
        faults = [witness.miscompilation(has_suspects) if witness.compiled else None for witness in self._witnesses]
        of_a, of_b = faults
        if of_a and of_b and of_a.site == of_b.site and not has_suspects:
            return None  # Both sides have the same fault, so it is no difference between them.
        for side, fault in zip(self._matching.sides, faults, strict=True):
            if fault:
                self.fault = fault
                self._found.cause = "random" if fault.random else "compiler"
                self._found.places = [side.place(fault.site, fault.phase)] if fault.site else []
                return sentences.miscompiled(self._found, side.letter, fault)
        return None

    def _comes_with_compiling(self, result: PairedResult) -> bool:
        """Whether the sides are much closer when both run eagerly."""
        return self._matching.eager_gap(result) < self._matching.gap(result) / thresholds.TIMES_SPREAD

    def _blame_compiler_without_line(self, result: PairedResult) -> str | None:
        """Blame the compiler where no bisection has: in a file, which cannot be bisected, or for an infinite gap."""
        apart = self._matching.gap(result)
        if apart < math.inf:
            is_cleared = all(witness.is_live for witness in self._witnesses if witness.compiled)
            if is_cleared or not self._is_beyond_doubt(result, apart, None):
                return None
        self._found.cause = "compiler"
        return sentences.compiled_in_file(self._matching, result)

    # --- Precision ---

    def _blame_precision(self, result: PairedResult) -> str | None:
        """Blame a line of the side that rounds more, unless the gap is ordinary after all."""
        matching = self._matching
        apart = matching.eager_gap(result)
        if self._logic.is_blind and apart < math.inf:
            return None
        errors = matching.errors(result, [side.given for side in matching.sides])
        worse = errors.index(max(errors))
        side = matching.sides[worse]

        deviation = self._ask_judge(result, worse) if apart < math.inf else None
        if deviation and not deviation.is_off:
            self._allowed_by_judge[result] = max(deviation.allowed, apart)
            return None
        if not result.is_float and deviation is None:  # Only the judge tells which choices were close.
            return None

        # Beside a side that rounds as much, any result that is off stands out. Beside float32, it must be alarming.
        stands_out = deviation is not None and (self._round_alike or _is_alarming(deviation))
        blame = None
        if deviation and stands_out and result.kind != "change":
            blame = self._witnesses[worse].blame(deviation)
        if blame:
            places = self._places(worse, blame.site, blame.phase)
        elif self._is_beyond_doubt(result, apart, deviation):
            places = self._places(worse, self._first_inexact(side, result, errors[worse]), result.phase)
        else:
            if result.kind in ("output", "gradients"):
                self.remarks.append(sentences.no_single_line(side.letter, has_searched=stands_out))
            return None
        self._found.cause = "precision"
        self._found.places = places
        return sentences.in_precision(self._found, matching, result, self.allowed(result), blame, self._logic.reference)

    def _ask_judge(self, result: PairedResult, side_number: int) -> Deviation | None:
        """What the judge says of a result on one side. It knows only whole tensors, of a run narrower than float32."""
        witness = self._witnesses[side_number]
        if witness.format == "float32" or not (result.is_whole or result.parts):
            return None
        if result.kind == "gradients":
            return witness.deviation(result.kind, "")
        value = self._matching.sides[side_number].values[result.values[side_number][0]]
        return witness.deviation(result.kind, value.name)

    def _is_beyond_doubt(self, result: PairedResult, apart: float, judged: Deviation | None) -> bool:
        """Whether a gap is a difference although no line is known to cause it."""
        allowed, tolerance = self.allowed(result), verdict.tolerance(result.kind, self._dtype)
        if apart == math.inf:
            return True
        if apart <= allowed:
            return False
        if judged:
            is_ruined = judged.is_grave or apart > thresholds.LOST_CHANGE
            return is_ruined or (self._round_alike and _is_alarming(judged))
        if result.kind == "output" and self._round_alike:
            return apart > min(tolerance, thresholds.TIMES_SPREAD * allowed)
        if result.kind == "change":
            # Only the judge tells which of Adam's steps are luck. A weight in half precision loses its steps anyway.
            may_be_luck = result.trains and not self._is_stored_in_half(result)
            return apart > thresholds.LOST_CHANGE and not may_be_luck
        return apart > tolerance

    def _is_stored_in_half(self, result: PairedResult) -> bool:
        return any(side.dtype(own[0]) in HALVES for side, own in self._matching.of(result))

    def _first_inexact(self, side: Side, result: PairedResult, error: float) -> CallSite:
        """Where a side has first gained much of its `error` in a result."""
        if result.parts:
            result = max(result.parts, key=self._matching.squared_difference)
        own = result.values[side.letter == "b"]
        if result.kind == "change" and (result.trains or side.dtype(own[0]) in HALVES):
            written = side.given.sketches[own[0]] or side.values[own[0]]
            return written.site
        return origins.first_inexact(side, own, self._much_of(error, result), result.phase)

    def _much_of(self, error: float, result: PairedResult) -> float:
        """How far off a value on the way to a result must be, to count as the start of the result's `error`."""
        if error == math.inf:
            return math.inf
        # More than rounding explains, or else a decisive share of the error.
        telling = min(self.allowed(result), thresholds.DECISIVE_SHARE * error)
        # Never less than a fix may leave. An error above 1 counts as 1, since nothing is left of the result by then.
        return max(telling, thresholds.MENDED * min(error, 1.0))

    def _places(self, side_number: int, site: CallSite, phase: Phase) -> list[Place]:
        """A call on one side, and its twin on the other if it has one."""
        pairing = self._matching.pairings[side_number]
        places = [pairing.x.place(site, phase)]
        at_site = (index for index, value in enumerate(pairing.x.values) if value.site == site and not value.role)
        if twin := pairing.twins.get(next(at_site, -1)):
            places.append(pairing.y.place(pairing.y.values[twin.other].site, phase))
        return places

    # --- Choices that rounding has changed ---

    def _first_flip(self) -> _Flip | None:
        """The first integers or booleans that are made from activations, and that rounding has changed."""
        from_a, from_b = self._matching.pairings
        pairing = from_b if from_a.has_extra_rows else from_a  # Start from the side whose rows all have a counterpart.
        x, y = pairing.x, pairing.y
        for index, value in enumerate(x.values):
            twin = pairing.twins.get(index)
            is_choice = not is_float(value.dtype) and x.from_weights[index]
            if not (is_choice and twin and pairing.agrees(index, twin)):
                continue
            apart = gap(x.given.rows("forward")[x.span(index)], y.given.rows("forward")[twin.rows])
            if (apart or 0) > thresholds.FLOAT32_NOISE:
                return _Flip(x, index)
        return None

    def _scores_before_first_flip(self) -> PairedResult | None:
        """The last activation that both sides have before the first flip, or without one before the first output."""
        matching = self._matching
        side, end = self._first_flip() or (matching.sides[0], matching.sides[0].outputs[0])
        pairing = matching.pairings[side.letter == "b"]
        for index in reversed(range(end)):
            value = side.values[index]
            is_activation = is_float(value.dtype) and side.from_weights[index] and not value.role
            match = pairing.counterpart(index) if is_activation else None
            if match is None:
                continue
            is_missing = np.isnan(pairing.y.given.rows("forward")[match.rows]).any()
            if not is_missing:
                return matching.result("output", pairing, index, match)
        return None


def _is_alarming(result: Deviation) -> bool:
    """Whether a diagnosis would warn of it."""
    return verdict.severity(Trial(deviations=[result])) != "note"
