"""What follows from the deviations of runs: how large an error is allowed, and whether a change has helped."""

from __future__ import annotations

import math
from dataclasses import replace

from ..model import thresholds
from ..model.deviation import Deviation, ResultKind
from ..model.finding import Severity, Trial
from ..model.thresholds import THRESHOLDS
from .words import percent


def tolerance(kind: ResultKind, dtype: str) -> float:
    """The error beyond which a result is gravely off, if its allowance does not cover it."""
    if kind == "row":
        return max(thresholds.RUINED_OUTPUT, THRESHOLDS[dtype].grad_tolerance)
    return THRESHOLDS[dtype].tolerance if kind == "output" else THRESHOLDS[dtype].grad_tolerance


def allowance(kind: ResultKind, dtype: str, elements: int, spread: float = 0.0) -> float:
    """The error that rounding in `dtype` explains. `spread` is how far a jitter of one rounding moves the result."""
    limit = tolerance(kind, dtype)
    if kind == "row":
        return limit
    plain = min(thresholds.ROUNDOFFS[kind] * THRESHOLDS[dtype].roundoff, limit)
    if elements < thresholds.FEW_ELEMENTS:
        return max(plain, thresholds.TIMES_SPREAD_OF_FEW * spread)
    measured = thresholds.TIMES_JITTER * spread
    if kind in ("output", "gradients"):
        # Code that magnifies rounding this much is ruined by it, and a few lines in float32 may still save it.
        measured = min(measured, limit)
    return max(plain, measured)


def beside_peer(result: Deviation, peer: Deviation | None, least: float = 0.0) -> Deviation:
    """Allow one op's result what its `peer` has, which is the same result from trusted code in the same dtypes.

    An op may also be as sensitive as its mathematics is, so its spread counts in full.
    """
    if result.mismatch and not (peer and peer.mismatch):
        return result
    unavoidable = max(result.spread, peer.error if peer else 0.0)
    return replace(result, allowed=max(result.allowed, thresholds.TIMES_JITTER * unavoidable, least))


def severity(run: Trial) -> Severity:
    """Of the harm that a run shows. One gradient or one row that is gravely off makes only a warning.

    A finding need not get this severity. Where no line is found to blame, `checks/rounding.py` gives a note, or a
    warning from `RUINED_OUTPUT` on.
    """
    if not run.sound or any(found.is_grave and found.kind not in ("gradient", "row") for found in run.off):
        return "error"
    return "warning" if any(map(_is_alarming, run.off)) else "note"


def _is_alarming(result: Deviation) -> bool:
    return result.excess >= (
        thresholds.ALARMING_FOR_ALL_GRADIENTS if result.kind == "gradients" else thresholds.ALARMING
    )


def has_only_noise(run: Trial) -> bool:
    """Whether float32 has no gradients to compare a run's with, as under the sum of a softmax."""
    return run.sound and any(found.is_noise and found.error for found in run.of_kind("gradients"))


def is_mended(before: Deviation, after: Deviation | None) -> bool:
    """Whether a result has lost most of its error. One that a run lacks has none."""
    if after is None:
        return True
    # A result that is more than 100% off is no worse than one that is zero.
    error = min(before.error, 1.0)
    if after.error <= thresholds.MENDED * error:
        return True
    return not after.is_off and after.error <= thresholds.MENDED_WITHIN_ALLOWANCE * before.error


def helps(before: Trial, after: Trial) -> bool:
    """Whether a change has removed what was worst about a run: its breaking, or most of its worst result's error."""
    if not after.sound:
        return False
    if not before.sound:
        return not any(found.is_grave and found.error > thresholds.MENDED for found in after.of_kind("output"))
    return before.worst is not None and is_mended(before.worst, after.deviation_like(before.worst))


def most_telling(before: Trial, after: Trial | None = None) -> Deviation:
    """The result by which to describe a run that has some that are off: an output, if the same cause spoils one."""
    assert before.worst
    outputs = [found for found in before.off if found.kind == "output"]
    mended = [found for found in outputs if after is None or is_mended(found, after.deviation_like(found))]
    return max(mended, key=lambda found: found.excess, default=before.worst)


def holds(before: Trial, after: Trial) -> bool:
    """Whether a fix leaves every result fit for use: none is gravely off, and none has become much worse."""
    if not after.sound:
        return False
    for found in after.off:
        earlier = before.deviation_like(found)
        has_grown = earlier is not None and found.error * thresholds.MENDED_WITHIN_ALLOWANCE > max(
            earlier.error, found.allowed
        )
        if found.is_grave or has_grown:
            return False
    return True


def named(result: Deviation) -> str:
    """A result as the subject of a sentence."""
    if result.kind == "gradients":
        return "the gradients"
    if result.kind == "change" and result.name.endswith(".grad"):
        return f"what the step leaves in {result.name}"
    if result.kind in ("gradient", "change"):
        return f"the {result.kind} of {result.name}"
    output = "the output" if result.name == "output" else f"the returned {result.name}"
    return f"the worst row of {output}" if result.kind == "row" else output


def described(result: Deviation) -> str:
    """How a result differs from float32's, as a clause."""
    name, verb = named(result), "are" if result.kind == "gradients" else "is"
    if result.mismatch == "shape":
        return f"{name} has another shape than in float32"
    if result.mismatch == "missing":
        return f"{name} is missing, where the float32 run has it"
    if result.error == math.inf:
        return f"{name} {verb} inf or NaN where float32's {verb} not"
    return (
        f"{name} {verb} {percent(result.error)} away from float32's, where rounding explains {percent(result.allowed)}"
    )
