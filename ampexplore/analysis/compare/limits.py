"""How large a gap is ordinary for the formats of two runs."""

from __future__ import annotations

from collections.abc import Sequence

from ...model.dtypes import FORMATS
from ...model.graph import Phase
from ...model.recording import Recording
from ...model.thresholds import THRESHOLDS, Thresholds

TIMES_ORDINARY = 3  # Two runs with independent errors of one size are 1.4 times that apart.
FEW_ELEMENTS = 16  # The error of fewer is a matter of luck.
_FLOAT32 = THRESHOLDS["float32"]


def thresholds(dtype: str) -> Thresholds:
    return THRESHOLDS.get(dtype.partition("_")[0], _FLOAT32)


def roundoff(dtype: str) -> float:
    return 2.0 ** -(FORMATS[dtype].fraction_bits + 1)


def coarsest(formats: Sequence[str]) -> str:
    return max(formats, key=roundoff)


def format_of(recording: Recording) -> str:
    """The coarsest that a run computed in."""
    nodes = [node for node in recording.stages["eager"].nodes if node.kind != "view"]
    used = {value.dtype for node in nodes for value in node.outputs} & (FORMATS.keys() - {"float64"})
    if any(node.math_mode == "tf32" for node in nodes):
        used.add("float16")  # TF32 has as many bits.
    return coarsest([*used] or ["float32"])


def explained(formats: Sequence[str], errors: Sequence[float], phase: Phase = "forward") -> float:
    """From each side's distance to its own reference. The better side shows what is ordinary for this model.

    Float32's error says little of half precision's, since its sums round too. Beside it, the level is a typical one.
    """
    dtype = coarsest(formats)
    if dtype != "float32" and "float32" in formats:
        errors = [min(error, thresholds(dtype).harmless / TIMES_ORDINARY) for error in errors]
        level = max(errors) * (1 if phase == "forward" else 10)
    else:
        level = min(error * roundoff(dtype) / roundoff(name) for name, error in zip(formats, errors, strict=True))
    least = 2.25 * roundoff(dtype) if dtype != "float32" else _FLOAT32.harmless
    if phase != "forward":  # One activation on the other side of a ReLU's kink moves gradients a lot.
        least = thresholds(dtype).grad_tolerance / 3
    return max(least, TIMES_ORDINARY * min(level, 0.3))
