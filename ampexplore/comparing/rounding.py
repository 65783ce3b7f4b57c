"""Judges the gap between two sides that compute the same. It comes from rounding, or from the compiler."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from ..analysis import verdict
from ..analysis.compare import limits, origins, sentences
from ..analysis.compare.results import PairedResult
from ..analysis.compare.rows import gap
from ..analysis.compare.side import Side
from ..model import thresholds
from ..model.accuracy import CallSite
from ..model.comparison import Compared
from ..model.deviation import Deviation
from ..model.dtypes import HALVES, is_float
from ..model.finding import Trial
from ..model.miscompilation import Miscompilation
from .logic import Logic, first_kind
from .runs import Witness


class RoundingJudge:
    """`decide` fills in the verdict, the cause and the places. `fault` is the compiler's, if it has one."""

    def __init__(self, found: Compared, runs: tuple[Witness, Witness], logic: Logic) -> None:
        self._found, self._runs, self._logic, self._matching = found, runs, logic, logic.matching
        self._formats = [side.format for side in runs]
        self._dtype = limits.coarsest(self._formats)
        self._measured: dict[PairedResult, float] = {}  # What the judge has allowed, after further runs.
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
        return max(allowed, self._measured.get(result, 0.0))

    def decide(self) -> str:
        """Gives the sentence of the verdict."""
        found, matching = self._found, self._matching
        outputs = [result for result in matching.outputs if result.is_float] or list(self._before_first_flip())
        choices = [result for result in matching.outputs if not result.is_float]
        results = outputs + choices + matching.all_gradients + matching.gradients + matching.changes
        self._find_closer(results)
        suspects = [result for result in results if self._is_suspect(result)]
        if said := self._blame_compiler(suspects):
            return said
        # What is inf on one side only comes first, since it is the plainest.
        for result in sorted(suspects, key=lambda result: (result.kind != "output", matching.gap(result) < math.inf)):
            if said := self._blame_rounding(result):
                return said
        found.verdict = "rounding"
        if flip := next(self._flips(), None):
            self.remarks.append(sentences.flipped(found, flip[0].place(flip[0].values[flip[1]].site)))
        return sentences.rounding(matching, self.allowed, None if self._logic.is_blind else self._logic.reference)

    def _is_suspect(self, result: PairedResult) -> bool:
        matching = self._matching
        apart = matching.gap(result)
        if apart == math.inf:
            return True
        if self._logic.is_blind:  # Nothing can show a cause, but for a bisection of compiled code.
            return apart > self.allowed(result) and any(runs.compiled for runs in self._runs)
        if not result.is_float:
            return apart > max(self.allowed(result), thresholds.FLIPPED_SHARE)
        is_lopsided = len(set(self._formats)) > 1
        is_grave = result.kind == "output" and apart > verdict.tolerance("output", self._dtype)
        return apart > self.allowed(result) or (is_lopsided and is_grave)

    def _blame_compiler(self, suspects: list[PairedResult]) -> str | None:
        found = self._found
        faults = [runs.miscompilation(bool(suspects)) if runs.compiled else None for runs in self._runs]
        if faults[0] and faults[1] and faults[0].site == faults[1].site and not suspects:
            return None
        for side, fault in zip(self._matching.sides, faults, strict=True):
            if fault:
                self.fault, found.cause = fault, "random" if fault.random else "compiler"
                found.places = [side.place(fault.site, fault.phase)] if fault.site else []
                return sentences.miscompiled(found, side.letter, fault)
        return None

    def _blame_rounding(self, result: PairedResult) -> str | None:
        """None if the gap is ordinary after all."""
        found, matching = self._found, self._matching
        apart = matching.eager_gap(result)
        if apart < matching.gap(result) / thresholds.TIMES_SPREAD:
            return self._blame_compiler_unseen(result)
        if self._logic.is_blind and apart < math.inf:
            return None
        errors = matching.errors(result, [side.given for side in matching.sides])
        number = errors.index(max(errors))
        side, runs, own = matching.sides[number], self._runs[number], result.values[number]
        name = "" if result.kind == "gradients" else side.values[own[0]].name
        is_measurable = apart < math.inf and runs.format != "float32" and (result.is_whole or bool(result.parts))
        deviation = runs.deviation(result.kind, name) if is_measurable else None
        if deviation and not deviation.is_off:
            self._measured[result] = max(deviation.allowed, apart)
            return None
        if not (result.is_float or deviation):  # Only the judge tells which choices were close.
            return None
        # Beside a side that rounds as much, any result that is off stands out. Beside float32, it must be alarming.
        is_telling = deviation and (limits.are_comparable(self._formats) or _is_alarming(deviation))
        blame = runs.blame(deviation) if deviation and is_telling and result.kind != "change" else None
        if blame:
            site, phase = blame.site, blame.phase
        elif self._is_beyond_doubt(result, apart, deviation):
            site, phase = self._first_inexact(side, result, errors[number]), result.phase
        else:
            if result.kind in ("output", "gradients"):
                self.remarks.append(sentences.no_single_line(side.letter, has_searched=bool(is_telling)))
            return None
        found.cause, found.places = "precision", [side.place(site, phase)]
        pairing = matching.pairings[number]
        at_site = (index for index, value in enumerate(side.values) if value.site == site and not value.role)
        if twin := pairing.twins.get(next(at_site, -1)):
            found.places.append(pairing.y.place(pairing.y.values[twin.other].site, phase))
        return sentences.in_precision(found, matching, result, self.allowed(result), blame, self._logic.reference)

    def _blame_compiler_unseen(self, result: PairedResult) -> str | None:
        """The eager runs are much closer. A live side has been bisected and cleared, unless the gap is infinite."""
        apart = self._matching.gap(result)
        is_cleared = all(runs.is_live for runs in self._runs if runs.compiled)
        if apart < math.inf and (is_cleared or not self._is_beyond_doubt(result, apart, None)):
            return None
        self._found.cause = "compiler"
        return sentences.compiled_in_file(self._matching, result)

    def _is_beyond_doubt(self, result: PairedResult, apart: float, judged: Deviation | None) -> bool:
        """Whether a gap is a difference although no line is known to cause it."""
        allowed, tolerance = self.allowed(result), verdict.tolerance(result.kind, self._dtype)
        if apart == math.inf:
            return True
        if apart <= allowed:
            return False
        if judged:
            is_ruined = judged.is_grave or apart > thresholds.LOST_CHANGE
            return is_ruined or (_is_alarming(judged) and limits.are_comparable(self._formats))
        if result.kind == "output" and limits.are_comparable(self._formats):
            return apart > min(tolerance, thresholds.TIMES_SPREAD * allowed)
        if result.kind == "change":  # Only the judge tells which of Adam's steps are luck.
            dtypes = {side.dtype(own[0]) for side, own in self._matching.of(result)}
            return apart > thresholds.LOST_CHANGE and (not result.trains or not dtypes.isdisjoint(HALVES))
        return apart > tolerance

    def _first_inexact(self, side: Side, result: PairedResult, error: float) -> CallSite:
        """Where the worse side has first gained much of its error."""
        if result.parts:
            result = max(result.parts, key=self._matching.squared_difference)
        own = result.values[side.letter == "b"]
        if result.kind == "change" and (result.trains or side.dtype(own[0]) in HALVES):
            return (side.given.sketches[own[0]] or side.values[own[0]]).site
        if error == math.inf:
            return origins.first_inexact(side, own, math.inf, result.phase)
        least = max(thresholds.MENDED * min(error, 1.0), min(self.allowed(result), thresholds.DECISIVE_SHARE * error))
        return origins.first_inexact(side, own, least, result.phase)

    def _find_closer(self, results: list[PairedResult]) -> None:
        matching = self._matching
        apart = [result for result in results if result.kind != "gradient" and not matching.is_identical(result)]
        if apart and not self._logic.blur:
            worst = max(first_kind(apart), key=matching.gap)
            one, two = matching.errors(worst)
            if one != two:
                self._found.closer = "a" if one < two else "b"
            self.remarks.append(sentences.closer(worst, one, two, self._logic.reference))

    def _flips(self) -> Iterator[tuple[Side, int]]:
        """The integers and booleans that are made from activations, and that rounding has changed."""
        pairing = self._matching.pairings[self._matching.pairings[0].has_extra_rows]
        x, y = pairing.x, pairing.y
        for index, value in enumerate(x.values):
            twin = pairing.twins.get(index)
            if is_float(value.dtype) or not (twin and x.from_weights[index] and pairing.agrees(index, twin)):
                continue
            apart = gap(x.given.rows("forward")[x.span(index)], y.given.rows("forward")[twin.rows])
            if (apart or 0) > thresholds.FLOAT32_NOISE:
                yield x, index

    def _before_first_flip(self) -> Iterator[PairedResult]:
        """Where all outputs are choices, such as tokens, the numbers that the first differing one was made from."""
        matching = self._matching
        side, end = next(self._flips(), (matching.sides[0], matching.sides[0].outputs[0]))
        pairing = matching.pairings[side.letter == "b"]
        for index in reversed(range(end)):
            value = side.values[index]
            is_activation = is_float(value.dtype) and side.from_weights[index] and not value.role
            match = pairing.counterpart(index) if is_activation else None
            if match and not np.isnan(pairing.y.given.rows("forward")[match.rows]).any():
                yield matching.result("output", pairing, index, match)
                return


def _is_alarming(result: Deviation) -> bool:
    """Whether a diagnosis would warn of it."""
    return verdict.severity(Trial(deviations=[result])) != "note"
