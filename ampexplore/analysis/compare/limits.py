"""How large a gap between two runs is ordinary for their formats. The numbers are those of the judge."""

from __future__ import annotations

from collections.abc import Sequence

from ...model import thresholds
from ...model.deviation import ResultKind
from ...model.thresholds import THRESHOLDS
from .. import verdict


def coarsest(formats: Sequence[str]) -> str:
    return max(formats, key=lambda name: THRESHOLDS[name].roundoff)


def are_comparable(formats: Sequence[str]) -> bool:
    """Whether one side's error shows what is ordinary for the other. Float32's does not, since its sums round too."""
    return "float32" not in formats or coarsest(formats) == "float32"


def noise_in(kind: ResultKind, noise_of_outputs: float) -> float:
    """The gap that a wide format's own rounding may leave in a result. Gradients and changes cancel more."""
    return noise_of_outputs if kind == "output" else thresholds.TIMES_NOISE * noise_of_outputs


def explained(kind: ResultKind, formats: Sequence[str], errors: Sequence[float], elements: int) -> float:
    """The gap that rounding explains, given each side's distance from its own reference.

    The better side's error is the spread, measured for free: it shows what this model does to roundings.
    """
    dtype = coarsest(formats)
    roundoff = THRESHOLDS[dtype].roundoff
    spread = 0.0
    if are_comparable(formats):
        pairs = zip(formats, errors, strict=True)
        spread = min(error * roundoff / THRESHOLDS[name].roundoff for name, error in pairs)
    allowed = max(verdict.allowance(kind, dtype, elements), thresholds.TIMES_SPREAD * spread)
    if kind in ("output", "gradients"):
        allowed = min(allowed, thresholds.MOST_EXPLAINED_GAP)
    if elements < thresholds.FEW_ELEMENTS:
        allowed *= thresholds.TIMES_SPREAD_OF_FEW / thresholds.TIMES_SPREAD
    if dtype == "float32" and kind != "output":  # Long sums in another order differ by more than any jitter shows.
        allowed = max(allowed, verdict.tolerance("output", dtype))
    return allowed
