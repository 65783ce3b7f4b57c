"""The judge: for each result of a run, its error against the reference, and how much of it rounding explains.

Every feature that gives a verdict asks here. A result is "off" if its error is beyond its allowance. Most results are
within the plain allowance of their format (`verdict.allowance`), and cost no further run. For one that is not, the
judge measures what healthy code could not avoid, and widens the allowance by that:

- The spread: how far the result moves when the reference runs again with its weights and inputs jittered by one
  rounding. A result that even float32's rounding moves much is noise, and is never off.
- The flips: how far it moves because rounding has tipped close decisions, such as a top-k or the side of a ReLU.
  To see that, the run is made again with the decisions of the reference.

Each measurement is made only if it is needed, and then holds for all later runs that this judge sees.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from ..analysis import verdict
from ..analysis.checks.errors import is_same_failure, names_a_dtype
from ..analysis.masks import Masks
from ..model import thresholds
from ..model.deviation import Deviation
from ..model.finding import Trial
from ..model.thresholds import THRESHOLDS
from ..rerun.rerun import Rerun
from ..runtime.stats.distance import all_finite_later
from .results import Key, Measured, ending_of, measure_results

# Runs the reference again with a jitter of this roundoff, from this seed.
Jitter = Callable[[float, int], Rerun]


class Judge:
    """Judges runs in the format `dtype` against `reference`. Without `jitter`, the plain allowances hold.

    `jitter_failure` is what a jittered run has raised. Then only grave errors are beyond doubt, and only they count.
    """

    def __init__(self, reference: Rerun, dtype: str, masks: Masks, jitter: Jitter | None = None) -> None:
        self.reference = reference
        self.dtype = dtype
        self.masks = masks
        self.jitter_failure: str | None = None
        self._jitter = jitter
        self._spread_jitters = 0  # How many jittered runs have measured the spread, and how many the noise.
        self._noise_jitters = 0
        self._spreads: dict[Key, float] = {}
        self._noise: set[Key] = set()
        self._flips: dict[Key, float] = {}
        self._has_measured_flips = False
        self._ceilings: dict[Key, float] = {}  # The most to which flips may widen an allowance.

    def glance(self, run: Rerun) -> Trial:
        """Judge a run by what has been measured so far. Nothing runs."""
        return self._trial(run, self._errors_of(run))

    def trial(self, run: Rerun, deciding_alike: Callable[[], Rerun] | None = None, can_flip: bool = False) -> Trial:
        """Judge a run. If a result seems off, first measure whether the spread or the flips explain that.

        - `deciding_alike` makes the run again with the reference's close decisions, if it has any.
        - `can_flip`: flips are likelier than the spread to explain an error, so they are measured first.
        """
        errors = self._errors_of(run)
        trial = self._trial(run, errors)
        is_broken = trial.failure is not None or not trial.finite_outputs
        if not trial.off or is_broken or self.reference.exception:
            return trial

        if can_flip and all(map(_may_be_flipped, trial.off)):
            errors_alike = self._measure_flips(run, errors, deciding_alike)
            if errors_alike is None:
                self._measure_spreads(errors, excuses_flips=True)
            else:  # Only what the flips leave over needs a spread to explain it.
                self._measure_spreads(errors_alike, excuses_flips=False)
        else:
            self._measure_spreads(errors, excuses_flips=True)
            errors_alike = self._measure_flips(run, errors, deciding_alike)

        # What is off even when the run decides alike stays off, however much the flips add to it.
        still_off = {found.key for found in self._deviations(errors_alike or {}, excuses_flips=False) if found.is_off}
        for key in still_off & self._flips.keys():
            # Nor may the flips of this faulty run excuse it when it is judged again. The ceiling caps what flips
            # allow. Dividing keeps that below this error, so that the result stays off.
            self._ceilings[key] = errors[key].error / thresholds.TIMES_FLIPS
        trial.deviations = [
            self._deviation(key, measured, excuses_flips=key not in still_off) for key, measured in errors.items()
        ]
        return trial

    @property
    def has_flips(self) -> bool:
        """Whether close decisions have been seen to change a result."""
        return any(self._flips.values())

    def _errors_of(self, run: Rerun) -> dict[Key, Measured]:
        return measure_results(run, self.reference, self.masks)

    def _measure_spreads(self, errors: dict[Key, Measured], excuses_flips: bool) -> None:
        """Jitter the reference for as long as that may explain one of these errors, and note how far results move.

        A spread is a matter of luck, too. So there may be several jitters, and the largest move counts.
        """
        if self._jitter is None:
            return
        while self._spread_jitters < thresholds.MOST_JITTERS and not self.jitter_failure:
            deviations = self._deviations(errors, excuses_flips)
            in_doubt = [found for found in deviations if found.is_off and not found.mismatch]
            is_beyond_luck = any(_is_beyond_luck(found, errors[found.key].elements) for found in in_doubt)
            if not in_doubt or (self._spread_jitters > 0 and is_beyond_luck):
                break
            self._spread_jitters += 1
            moves = self._moves(self._jitter(THRESHOLDS[self.dtype].roundoff, self._spread_jitters))
            for key, move in moves.items():
                self._spreads[key] = max(move, self._spreads.get(key, 0.0))

        # The test for noise gets as many tries as the spread has had.
        while self._noise_jitters < self._spread_jitters and not self.jitter_failure:
            untested = [found for found in self._deviations(errors, excuses_flips) if not found.is_noise]
            # The first try is also for results that are excused, since the error of noise must not stand as a figure.
            if self._noise_jitters > 0:
                untested = [found for found in untested if found.is_off]
            if not any(_may_be_noise(found) for found in untested if not found.mismatch):
                break
            self._noise_jitters += 1
            moves = self._moves(self._jitter(THRESHOLDS["float32"].roundoff, self._noise_jitters))
            self._noise.update(key for key, move in moves.items() if move > thresholds.SPREAD_OF_NOISE)

    def _moves(self, jittered: Rerun) -> dict[Key, float]:
        """How far each result of a jittered run is from the reference. If it has raised, that is noted."""
        if jittered.exception:
            self.jitter_failure = type(jittered.exception).__name__
            return {}
        return {key: found.error for key, found in self._errors_of(jittered).items() if math.isfinite(found.error)}

    def _measure_flips(
        self, run: Rerun, errors: dict[Key, Measured], deciding_alike: Callable[[], Rerun] | None
    ) -> dict[Key, Measured] | None:
        """Note how far flips have moved each result of a run, and give the errors that it has without them.

        None if there was no need to measure that, or no way.
        """
        if deciding_alike is None or self._has_measured_flips:
            return None
        deviations = self._deviations(errors, excuses_flips=True)
        if not any(found.is_off and found.mismatch != "nonfinite" for found in deviations):
            return None
        alike = deciding_alike()
        self._has_measured_flips = True
        if alike.exception:
            return None
        errors_alike = self._errors_of(alike)
        for key, flip in measure_results(run, alike, self.masks).items():
            if key in errors_alike and not errors_alike[key].mismatch:
                self._flips[key] = flip.error
        return errors_alike

    def _trial(self, run: Rerun, errors: dict[Key, Measured]) -> Trial:
        trial = ending_of(run)
        trial.deviations = self._deviations(errors, excuses_flips=True)
        spoilt = [found.name for found in trial.of_kind("output") if found.mismatch == "nonfinite"]
        # Minus infinity is no mask where the reference has a number.
        trial.finite_outputs &= all_finite_later(run.outputs[name] for name in spoilt)()
        return trial

    def _deviations(self, errors: dict[Key, Measured], excuses_flips: bool) -> list[Deviation]:
        return [self._deviation(key, measured, excuses_flips) for key, measured in errors.items()]

    def _deviation(self, key: Key, measured: Measured, excuses_flips: bool) -> Deviation:
        kind, name = key
        return Deviation(
            kind,
            name,
            measured.error,
            allowed=self._allowance(key, measured, excuses_flips),
            tolerance=verdict.tolerance(kind, self.dtype),
            mismatch=measured.mismatch,
            is_noise=self._is_noise(key, measured),
            spread=self._spreads.get(key, 0.0),
        )

    def _allowance(self, key: Key, measured: Measured, excuses_flips: bool) -> float:
        """The error that rounding explains in one result, by all that has been measured so far."""
        kind, _ = key
        by_spread = verdict.allowance(kind, self.dtype, measured.elements, self._spreads.get(key, 0.0))
        by_storage = min(thresholds.STORED_ROUNDOFFS * measured.stored_rounding, thresholds.LOST_CHANGE)
        allowed = max(by_spread, by_storage)
        if self.jitter_failure:
            allowed = max(allowed, verdict.tolerance(kind, self.dtype))
        if not excuses_flips or measured.mismatch == "nonfinite":
            return allowed
        with_flips = allowed + thresholds.TIMES_FLIPS * self._flips.get(key, 0.0)
        return max(allowed, min(with_flips, self._ceilings.get(key, math.inf)))

    def _is_noise(self, key: Key, measured: Measured) -> bool:
        """Whether the reference of a result is zero but for rounding. A row is, if its output is."""
        kind, name = key
        is_gradient = kind in ("gradient", "gradients")
        grows_by_jitter = is_gradient and self._spreads.get(key, 0.0) > thresholds.GROWTH_OF_NOISE
        whole = ("output", name) if kind == "row" else key
        return measured.is_zero or grows_by_jitter or whole in self._noise


def _may_be_flipped(result: Deviation) -> bool:
    """Whether flips are a likely cause. They can replace a row, but a whole result over 100% off is rather noise."""
    return result.error < 1 or result.kind == "row"


def _is_beyond_luck(result: Deviation, elements: int) -> bool:
    """Whether a result is so far off that the spread of another jitter would not cover it."""
    return elements >= thresholds.FEW_ELEMENTS and result.excess > thresholds.BEYOND_LUCK


def _may_be_noise(result: Deviation) -> bool:
    """Whether a result is worth the test for noise. Half precision's noise is far larger than float32's, or zero."""
    return result.spread > thresholds.SPREAD_OF_NOISE and result.error > thresholds.DOUBTFUL_SPREAD


def has_same_fault(mixed: Rerun, reference: Rerun) -> bool:
    """Whether a float32 run that ran wholly in float32 goes wrong as the mixed run does. Only that clears precision."""
    if reference.left_narrow or reference.leak:
        return False
    mine, theirs = ending_of(mixed), ending_of(reference)
    if mine.failure and theirs.failure:
        return is_same_failure(mine.failure, theirs.failure) and not names_a_dtype(theirs.failure)
    if mine.failure or theirs.failure or mine.sound:
        return False
    if not mine.finite_outputs:
        return not theirs.finite_outputs
    return not theirs.finite_gradients
