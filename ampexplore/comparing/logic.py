"""Decides whether two sides compute the same, from their runs in float32 and, if need be, in float64."""

from __future__ import annotations

import math

from ..analysis import verdict
from ..analysis.compare import faded, limits, origins, sentences
from ..analysis.compare.results import Matching, PairedResult
from ..analysis.compare.side import SideRun
from ..model import thresholds
from ..model.dtypes import HALVES
from ..model.thresholds import SAME_IN_FLOAT32, SAME_IN_FLOAT64, THRESHOLDS
from .runs import Witness


class Logic:
    """Making it decides. `matching` pairs the sides by their runs in the format `reference`.

    - `differing`: the results that differ in that format, of the first kind that has any.
    - `split`: if there are none, a call that differs all the same.
    - `blur`: why a difference as small as rounding could not be seen, if that is so.
    - `is_blind`: a side has no float32 run, so the runs as captured are all there is.
    """

    def __init__(self, a: Witness, b: Witness) -> None:
        self._runs, self._formats = (a, b), [a.format, b.format]
        self._dtype = limits.coarsest(self._formats)
        self.reference, self.blur = "float32", sentences.no_reference(a, b)
        self.is_blind = bool(self.blur)
        self.remarks: list[str] = []
        self.split: faded.Split | None = None
        references = (a.given, b.given) if self.is_blind else (a.float32, b.float32)
        if not self.is_blind:
            self.matching = Matching(self._runs, references, SAME_IN_FLOAT32)
            self.blur = self._blur()
        if self.blur:
            self.matching = Matching(self._runs, references, THRESHOLDS[self._dtype].harmless)
        self.differing = first_kind(self._beyond_blur() if self.blur else self._beyond_float32())

    def _blur(self) -> str:
        matching, pairing = self.matching, self.matching.pairings[0]
        for index, match in pairing.leaves.items():
            mine, theirs = pairing.x.values[index], pairing.y.values[match.other]
            if mine.dtype != theirs.dtype and self._is_rounding(pairing.gap(index, match)):
                return f"{mine.name or 'a tensor'} is {mine.dtype} in a and {theirs.dtype} in b"
        leak = next(filter(None, (runs.float32.leak for runs in self._runs)), None)
        if leak and any(matching.wide_gap(result) > SAME_IN_FLOAT32 for result in matching.outputs):
            return f"`{leak}` stays in half precision in the float32 run"
        results = matching.outputs + matching.all_gradients
        is_off = any(matching.wide_gap(result) > _scaled(thresholds.FLOAT32_NOISE, result) for result in results)
        return self._rounded_merge() if is_off else _rounded_start(matching, self._dtype)

    def _is_rounding(self, gap: float | None) -> bool:
        return SAME_IN_FLOAT32 < (gap or 0) < THRESHOLDS[self._dtype].roundoff

    def _rounded_merge(self) -> str:
        """Weights that one side has worked out from the other's, as by a merge or a fold, were rounded to be stored."""
        pairings = self.matching.pairings
        strange = [origins.strange_weights(pairing) for pairing in pairings]
        if not all(strange) or origins.are_rearranged(*strange):
            return ""
        if pairings[0].x.calls == pairings[0].y.calls and not self._were_merged_beforehand():
            return ""
        fewer_first = sorted(zip(self.matching.sides, strange, strict=True), key=lambda pair: len(pair[1]))
        for side, weights in fewer_first:
            if half := next((weight for weight in weights if weight.dtype in HALVES), None):
                return f"{half.name} of side {side.letter} is stored in {half.dtype}, and the other side lacks it"
        return ""

    def _were_merged_beforehand(self) -> bool:
        """For the same code on both sides. Its weights are a rounding apart, or a factor has moved among them."""
        pairing, limits_of_dtype = self.matching.pairings[0], THRESHOLDS[self._dtype]
        gaps = (pairing.gap(index, match) or 0 for index, match in pairing.leaves.items())
        is_rounded = max(gaps, default=math.inf) < limits_of_dtype.roundoff
        return is_rounded or origins.is_factor_moved(pairing, limits_of_dtype.harmless, limits_of_dtype.tolerance)

    def _beyond_blur(self) -> list[PairedResult]:
        """The float32 runs have some of the roundings of the runs as captured, and so no more than their error."""
        matching, allowed = self.matching, {}
        for result in matching.outputs + matching.all_gradients + matching.changes:
            if self.is_blind and result.kind == "output":
                allowed[result] = thresholds.TIMES_OWN_ERROR * THRESHOLDS[self._dtype].harmless
            elif result.kind == "output" and result.elements >= thresholds.FEW_ELEMENTS:
                error = min(max(matching.errors(result)), verdict.tolerance("output", self._dtype))
                allowed[result] = max(thresholds.TIMES_OWN_ERROR * error, THRESHOLDS[self._dtype].roundoff)
            else:
                allowed[result] = verdict.tolerance(result.kind, self._dtype)
            if not result.is_float or result.trains:
                allowed[result] = max(allowed[result], self._allowed_beside_flips(result))
        differing = [result for result, most in allowed.items() if matching.wide_gap(result) > most]
        closest = min((allowed[result] for result in matching.outputs), default=math.inf)
        matching.pair_within(min(closest, THRESHOLDS[self._dtype].harmless))
        return differing

    def _allowed_beside_flips(self, result: PairedResult) -> float:
        """Rounding tips choices, and the sign of Adam's steps. The runs as captured show how often."""
        errors = self.matching.errors(result)
        least = thresholds.LOST_CHANGE if result.is_float else thresholds.FLIPPED_SHARE
        return max(least, limits.explained(result.kind, self._formats, errors, result.elements))

    def _beyond_float32(self) -> list[PairedResult]:
        """Where float32's own rounding may be the cause, float64 decides."""
        matching = self.matching
        # Rounding errors add up like a random walk.
        length = min(len(side.calls) for side in matching.sides)
        noise = thresholds.FLOAT32_NOISE * math.sqrt(max(1.0, length / thresholds.CALLS_OF_NOISE))
        doubtful = [result for result in matching.results if matching.wide_gap(result) > _scaled(noise, result)]
        sure = [result for result in first_kind(doubtful) if self._is_sure(result)]
        if sure and all(name in HALVES for name in self._formats):
            return [result for result in doubtful if result.kind != "change" or result in sure]
        if not doubtful and not self._has_doubtful_split(noise):
            return []
        wide = self._runs[0].float64()
        wider = self._runs[1].float64() if wide and not wide.failure else None
        if wide and wider and not wider.failure:
            self.reference, self.matching = "float64", Matching(self._runs, (wide, wider), SAME_IN_FLOAT32)
            return self._beyond_float64()
        if doubtful and not sure:
            self.remarks.append("The code could not run in float64, which tells float32's rounding from logic.")
        clear = thresholds.TIMES_NOISE * noise
        outputs = [result for result in doubtful if result.kind == "output" and matching.wide_gap(result) > clear]
        return outputs or [result for result in doubtful if self._is_sure(result)]

    def _has_doubtful_split(self, noise: float) -> bool:
        """Float32's own gaps grow step by step along a model. That of a call which differs stands out."""
        largest = 0.0
        for split in faded.splits(self.matching.pairings[0]):
            if split.has_other_arguments or split.gap > max(noise, thresholds.TIMES_SPREAD * largest):
                return True
            largest = max(largest, split.gap)
        return False

    def _is_sure(self, result: PairedResult) -> bool:
        """Whether a gap in float32 is too large for its rounding, in code that does not magnify roundings wildly."""
        matching = self.matching
        gap = matching.wide_gap(result)
        is_tame = min(matching.errors(result)) < thresholds.DOUBTFUL_SPREAD
        return is_tame and gap > (
            thresholds.LOST_CHANGE if result.trains else verdict.tolerance(result.kind, "float32")
        )

    def _beyond_float64(self) -> list[PairedResult]:
        """Weights and constants were still rounded to float32, so a gap must exceed what that format does."""
        matching = self.matching
        in_float32 = [side.layer(side.runs.float32) for side in matching.sides]
        differing = []
        for result in matching.results:
            own_error = min(matching.errors(result, in_float32))
            by_rounding = min(thresholds.TIMES_OWN_ERROR * own_error, thresholds.DOUBTFUL_SPREAD)
            if matching.wide_gap(result) > max(_scaled(thresholds.FLOAT32_NOISE, result), by_rounding):
                differing.append(result)
        if not any(result.kind == "output" for result in differing):
            self.split = self._lasting_split(in_float32)
        return [] if self.split else differing

    def _lasting_split(self, in_float32: list[SideRun]) -> faded.Split | None:
        """The first call that differs, and whose difference fades and is not undone, as a scale that was moved is."""
        matching, pairing = self.matching, self.matching.pairings[0]
        worst = max(matching.outputs, key=matching.wide_gap)
        lasting = matching.wide_gap(worst)
        if lasting <= (SAME_IN_FLOAT64 if matching.is_estimated(worst) else thresholds.FLOAT64_NOISE):
            return None
        is_same_code = faded.is_same_code(pairing)
        for split in faded.splits(pairing):
            ends = zip(matching.sides, (split.value, split.match.other), in_float32, strict=True)
            own_error = max(side.error(index, layer) or 0.0 for side, index, layer in ends)
            is_real = split.gap > max(SAME_IN_FLOAT64, thresholds.TIMES_OWN_ERROR * own_error)
            if is_same_code and (is_real or split.has_other_arguments):
                return split
            if is_real and lasting > thresholds.MOST_FADING * split.gap:
                return split
        return None


def first_kind(results: list[PairedResult]) -> list[PairedResult]:
    """Gradients must differ where outputs do, and changes where gradients do."""
    for kinds in (("output",), ("gradient", "gradients"), ("change",)):
        if found := [result for result in results if result.kind in kinds]:
            return found
    return []


def _rounded_start(matching: Matching, dtype: str) -> str:
    """What earlier micro-batches have left in `.grad` keeps its rounding in the float32 runs."""
    one, two = (side.runs.given.earlier_gradients for side in matching.sides)
    is_rounded = one != two and math.isclose(one, two, rel_tol=THRESHOLDS[dtype].harmless)
    matters = is_rounded and any(matching.wide_gap(result) > SAME_IN_FLOAT32 for result in matching.changes)
    return "the sides add to earlier gradients that are not quite equal" if matters else ""


def _scaled(noise: float, result: PairedResult) -> float:
    return noise if result.kind == "output" else thresholds.TIMES_NOISE * noise
