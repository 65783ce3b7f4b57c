"""Decides whether two sides compute the same, from their runs in float32 and, if need be, in float64.

Two sides that compute the same agree in float32, but for that format's own noise. There are three ways to an answer:

1. The float32 runs are blurred: they keep some roundings of half precision (`analysis/compare/blur.py`). Then only a
   gap beyond what those roundings explain is a difference.
2. The gap in float32 is within the noise, or far beyond it. That settles it.
3. The gap is in between, or one call stands out. Then both sides run in float64.
"""

from __future__ import annotations

import math

from ..analysis import verdict
from ..analysis.compare import faded, limits, sentences
from ..analysis.compare.blur import blur_of, missing_reference
from ..analysis.compare.results import Matching, PairedResult, first_kind
from ..analysis.compare.side import SideRun
from ..model import thresholds
from ..model.dtypes import HALVES
from ..model.sketches import SketchedRun
from ..model.thresholds import SAME_IN_FLOAT32, SAME_IN_FLOAT64, THRESHOLDS
from .runs import Witness


class Logic:
    """Whether two sides differ in logic. They do if there are `differing` results, or a `split`.

    - `reference`: the format whose runs have decided, "float32" or "float64". `matching` pairs the sides by those runs,
      and its `wide_gap` is the gap between them.
    - `differing`: the results that differ in that format, of the first kind that has any.
    - `split`: if there are none, a call that differs all the same.
    - `blur`: why a difference as small as rounding could not be seen, if that is so.
    - `is_blind`: a side has no float32 run, so the runs as captured stand in for the reference.
    """

    def __init__(self, a: Witness, b: Witness) -> None:
        self._witnesses = a, b
        self._formats = [a.format, b.format]
        self._dtype = limits.coarsest(self._formats)
        self.reference = "float32"
        self.split: faded.Split | None = None
        self.remarks: list[str] = []

        self.blur = missing_reference(a, b)
        self.is_blind = self.blur is not None
        if self.is_blind:
            references = a.given, b.given
        else:
            references = a.float32, b.float32
            self.matching = Matching(self._witnesses, references, SAME_IN_FLOAT32)
            self.blur = blur_of(self.matching, self._dtype)

        if self.blur:
            # Values that are a few roundings apart must now be paired as equal.
            self.matching = Matching(self._witnesses, references, THRESHOLDS[self._dtype].harmless)
            self.differing = first_kind(self._differing_despite_blur())
        else:
            self.differing = first_kind(self._differing_in_float32())

    # --- The float32 runs are blurred ---

    def _differing_despite_blur(self) -> list[PairedResult]:
        matching = self.matching
        results = matching.outputs + matching.all_gradients + matching.changes
        allowed = {result: self._allowed_under_blur(result) for result in results}
        # The search for the place must not take for equal two values whose gap would count in an output.
        strictest = min((allowed[result] for result in matching.outputs), default=math.inf)
        matching.pair_within(min(strictest, THRESHOLDS[self._dtype].harmless))
        return [result for result in results if matching.wide_gap(result) > allowed[result]]

    def _allowed_under_blur(self, result: PairedResult) -> float:
        """The gap that the blur explains. It comes from some of the roundings of the runs as captured."""
        of_dtype, tolerance = THRESHOLDS[self._dtype], verdict.tolerance(result.kind, self._dtype)
        if result.kind == "output" and self.is_blind:  # No error has been measured, so take an ordinary one.
            allowed = thresholds.TIMES_OWN_ERROR * of_dtype.harmless
        elif result.kind == "output" and result.elements >= thresholds.FEW_ELEMENTS:
            own_error = min(max(self.matching.errors(result)), tolerance)
            allowed = max(thresholds.TIMES_OWN_ERROR * own_error, of_dtype.roundoff)
        else:
            allowed = tolerance
        can_flip = not result.is_float or result.trains
        if can_flip:
            return max(allowed, self._allowed_for_flips(result))
        return allowed

    def _allowed_for_flips(self, result: PairedResult) -> float:
        """The gap from choices, and signs of Adam's steps, that rounding tips. The runs as captured show how often."""
        least = thresholds.LOST_CHANGE if result.is_float else thresholds.FLIPPED_SHARE
        errors = self.matching.errors(result)
        return max(least, limits.explained(result.kind, self._formats, errors, result.elements))

    # --- The float32 runs are sharp ---

    def _differing_in_float32(self) -> list[PairedResult]:
        """The results that differ. Where float32's own rounding may be the cause, float64 decides."""
        matching, noise = self.matching, self._float32_noise()
        doubtful = [
            result for result in matching.results if matching.wide_gap(result) > limits.noise_in(result.kind, noise)
        ]
        sure = [result for result in first_kind(doubtful) if self._is_sure(result)]
        # Only runs in half precision show how much the code magnifies roundings, which `_is_sure` relies on.
        if sure and all(name in HALVES for name in self._formats):
            return [result for result in doubtful if result.kind != "change" or result in sure]
        if not doubtful and not self._has_doubtful_split(noise):
            return []

        if in_float64 := self._runs_in_float64():
            self.reference = "float64"
            self.matching = Matching(self._witnesses, in_float64, SAME_IN_FLOAT32)
            return self._differing_in_float64()

        if doubtful and not sure:
            self.remarks.append(sentences.NO_FLOAT64)
        far_beyond_noise = thresholds.TIMES_NOISE * noise
        outputs = [result for result in doubtful if result.kind == "output"]
        clear_outputs = [result for result in outputs if matching.wide_gap(result) > far_beyond_noise]
        return clear_outputs or [result for result in doubtful if self._is_sure(result)]

    def _float32_noise(self) -> float:
        """The gap in an output that float32's own rounding may cause. Its errors add up like a random walk."""
        calls = min(len(side.calls) for side in self.matching.sides)
        return thresholds.FLOAT32_NOISE * math.sqrt(max(1.0, calls / thresholds.CALLS_OF_NOISE))

    def _is_sure(self, result: PairedResult) -> bool:
        """Whether a gap in float32 is too large for its rounding, in code that does not magnify roundings wildly."""
        is_tame = min(self.matching.errors(result)) < thresholds.DOUBTFUL_SPREAD
        limit = thresholds.LOST_CHANGE if result.trains else verdict.tolerance(result.kind, "float32")
        return is_tame and self.matching.wide_gap(result) > limit

    def _has_doubtful_split(self, noise: float) -> bool:
        """Whether the gap of one call stands out. Float32's own gaps grow step by step along a model."""
        largest = 0.0
        for split in faded.splits(self.matching.pairings[0]):
            if split.has_other_arguments or split.gap > max(noise, thresholds.TIMES_SPREAD * largest):
                return True
            largest = max(largest, split.gap)
        return False

    def _runs_in_float64(self) -> tuple[SketchedRun, SketchedRun] | None:
        """Those of both sides. The second is spared its run if the first has none."""
        runs = []
        for witness in self._witnesses:
            run = witness.float64()
            if run is None or run.failure:
                return None
            runs.append(run)
        return runs[0], runs[1]

    # --- Float64 decides ---

    def _differing_in_float64(self) -> list[PairedResult]:
        """The results that differ. If no output does, a call that differs becomes the `split`, and takes their place.

        Weights and constants were still rounded to float32, so a gap must exceed what that format does to a side.
        """
        matching = self.matching
        in_float32 = [side.layer(side.runs.float32) for side in matching.sides]
        differing = []
        for result in matching.results:
            own_error = min(matching.errors(result, in_float32))
            by_rounding = min(thresholds.TIMES_OWN_ERROR * own_error, thresholds.DOUBTFUL_SPREAD)
            noise = limits.noise_in(result.kind, thresholds.FLOAT32_NOISE)
            if matching.wide_gap(result) > max(noise, by_rounding):
                differing.append(result)
        if not any(result.kind == "output" for result in differing):
            self.split = self._lasting_split(in_float32)
        return [] if self.split else differing

    def _lasting_split(self, in_float32: list[SideRun]) -> faded.Split | None:
        """The first call that differs, and whose difference fades without being undone.

        Other code may undo a difference, as when it applies a scale later. Then next to nothing of it is left.
        """
        matching, pairing = self.matching, self.matching.pairings[0]
        worst = max(matching.outputs, key=matching.wide_gap)
        left_in_outputs = matching.wide_gap(worst)
        least_visible = SAME_IN_FLOAT64 if matching.is_estimated(worst) else thresholds.FLOAT64_NOISE
        if left_in_outputs <= least_visible:
            return None
        is_same_code = faded.is_same_code(pairing)
        for split in faded.splits(pairing):
            ends = zip(matching.sides, (split.value, split.match.other), in_float32, strict=True)
            own_error = max(side.error(index, run) or 0.0 for side, index, run in ends)
            is_real = split.gap > max(SAME_IN_FLOAT64, thresholds.TIMES_OWN_ERROR * own_error)
            is_undone = left_in_outputs <= thresholds.MOST_FADING * split.gap
            if is_same_code and (is_real or split.has_other_arguments):
                return split
            if is_real and not is_undone:
                return split
        return None
