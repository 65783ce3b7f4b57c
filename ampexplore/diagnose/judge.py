"""The judge: for each result of a run, its error against the reference, and how much of it rounding explains.

Every feature that gives a verdict asks here. Most results are within the plain allowance of their format. For one that
is not, the judge measures what healthy code could not avoid: first how far a jitter of one rounding moves the result,
and then what the close decisions do that rounding has tipped. Each measurement is made once, and only if it is needed.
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
        self.reference, self.dtype, self.masks = reference, dtype, masks
        self.jitter_failure: str | None = None
        self._jitter, self._jitters, self._fine_jitters = jitter, 0, 0
        self._spreads: dict[Key, float] = {}
        self._ceilings: dict[Key, float] = {}  # The flips of a faulty run must not excuse that run when it comes again.
        self._noise: set[Key] = set()
        self._flips: dict[Key, float] | None = None

    def glance(self, run: Rerun) -> Trial:
        """Judge a run by what has been measured so far. Nothing runs."""
        return self._trial(run, self._measured(run))

    def trial(self, run: Rerun, deciding_alike: Callable[[], Rerun] | None = None, can_flip: bool = False) -> Trial:
        """Judge a run. `deciding_alike` makes it again with the reference's close decisions, if it has any.

        `can_flip`: flips are likelier than the spread to explain an error, so they are measured first.
        """
        measured = self._measured(run)
        trial = self._trial(run, measured)
        if not trial.off or not trial.finite_outputs or trial.failure or self.reference.exception:
            return trial
        # A flip can replace a row. A whole result that is over 100% off is more likely zero but for rounding.
        tries_flips_first = can_flip and all(found.error < 1 or found.kind == "row" for found in trial.off)
        if not tries_flips_first:
            self._measure_spreads(measured)
        alike = None
        is_in_doubt = any(found.is_off and found.mismatch != "nonfinite" for found in self._deviations(measured))
        if is_in_doubt and deciding_alike and self._flips is None:
            alike = self._measure_flips(run, deciding_alike())
        if tries_flips_first:
            self._measure_spreads(measured if alike is None else alike, with_flips=alike is None)
        # What is off even when the run decides alike stays off, however much the flips add to it.
        still_off = {found.key for found in self._deviations(alike or {}, with_flips=False) if found.is_off}
        for key in still_off & (self._flips or {}).keys():
            self._ceilings[key] = measured[key].error / thresholds.TIMES_FLIPS
        trial.deviations = [self._deviation(key, found, key not in still_off) for key, found in measured.items()]
        return trial

    @property
    def has_flips(self) -> bool:
        """Whether close decisions have been seen to change a result."""
        return any((self._flips or {}).values())

    def _measured(self, run: Rerun) -> dict[Key, Measured]:
        return measure_results(run, self.reference, self.masks)

    def _measure_spreads(self, measured: dict[Key, Measured], with_flips: bool = True) -> None:
        """A spread is a matter of luck, too. So there are further jitters for as long as they may settle the matter."""
        if self._jitter is None:
            return
        while self._jitters < thresholds.MOST_JITTERS and (off := self._finitely_off(measured, with_flips)):
            of_many = (found for found in off if measured[found.key].elements >= thresholds.FEW_ELEMENTS)
            if self._jitters and any(found.excess > thresholds.BEYOND_LUCK for found in of_many):
                break
            self._jitters += 1
            for key, spread in self._moved_by(self._jitter, THRESHOLDS[self.dtype].roundoff, self._jitters).items():
                self._spreads[key] = max(spread, self._spreads.get(key, 0.0))
        # The test for noise gets as many tries as the spread has had.
        while self._fine_jitters < self._jitters and any(map(_may_be_noise, self._finitely_off(measured, with_flips))):
            self._fine_jitters += 1
            moved = self._moved_by(self._jitter, THRESHOLDS["float32"].roundoff, self._fine_jitters)
            self._noise.update(key for key, spread in moved.items() if spread > thresholds.SPREAD_OF_NOISE)

    def _finitely_off(self, measured: dict[Key, Measured], with_flips: bool) -> list[Deviation]:
        if self.jitter_failure:
            return []
        return [found for found in self._deviations(measured, with_flips) if found.is_off and not found.mismatch]

    def _moved_by(self, jitter: Jitter, roundoff: float, seed: int) -> dict[Key, float]:
        jittered = jitter(roundoff, seed)
        if jittered.exception:
            self.jitter_failure = type(jittered.exception).__name__
            return {}
        moved = self._measured(jittered)
        return {key: found.error for key, found in moved.items() if math.isfinite(found.error)}

    def _measure_flips(self, run: Rerun, alike: Rerun) -> dict[Key, Measured] | None:
        """Note how far the flips have moved each result, and give what is left without them."""
        self._flips = {}
        if alike.exception:
            return None
        left = self._measured(alike)
        for key, flip in measure_results(run, alike, self.masks).items():
            if key in left and not left[key].mismatch:
                self._flips[key] = flip.error
        return left

    def _trial(self, run: Rerun, measured: dict[Key, Measured]) -> Trial:
        trial = ending_of(run)
        trial.deviations = self._deviations(measured)
        spoilt = [found.name for found in trial.of_kind("output") if found.mismatch == "nonfinite"]
        # Minus infinity is no mask where the reference has a number.
        trial.finite_outputs &= all_finite_later(run.outputs[name] for name in spoilt)()
        return trial

    def _deviations(self, measured: dict[Key, Measured], with_flips: bool = True) -> list[Deviation]:
        return [self._deviation(key, found, with_flips) for key, found in measured.items()]

    def _deviation(self, key: Key, found: Measured, with_flips: bool) -> Deviation:
        kind, name = key
        spread, tolerance = self._spreads.get(key, 0.0), verdict.tolerance(kind, self.dtype)
        allowed = verdict.allowance(kind, self.dtype, found.elements, spread)
        allowed = max(allowed, min(thresholds.STORED_ROUNDOFFS * found.stored_rounding, thresholds.LOST_CHANGE))
        if self.jitter_failure:
            allowed = max(allowed, tolerance)
        if with_flips and found.mismatch != "nonfinite":
            with_them = allowed + thresholds.TIMES_FLIPS * (self._flips or {}).get(key, 0.0)
            allowed = max(allowed, min(with_them, self._ceilings.get(key, math.inf)))
        has_grown = kind in ("gradient", "gradients") and spread > thresholds.GROWTH_OF_NOISE
        whole = ("output", name) if kind == "row" else key
        is_noise = found.is_zero or has_grown or whole in self._noise
        return Deviation(kind, name, found.error, allowed, tolerance, found.mismatch, is_noise, spread)


def _may_be_noise(result: Deviation) -> bool:
    """Half precision's noise is far larger than float32's, or it is exactly zero."""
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
    return not theirs.finite_outputs if not mine.finite_outputs else not theirs.finite_gradients
