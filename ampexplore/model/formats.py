"""The arithmetic of floating-point formats."""

from __future__ import annotations

import math
from typing import NamedTuple


class Limits(NamedTuple):
    """The largest value, the least normal one, and the magnitude below which values round to zero."""

    largest: float
    normal: float
    vanishing: float


def _ieee(exponent_bits: int, fraction_bits: int) -> Limits:
    top = 2 ** (exponent_bits - 1) - 1
    return Limits((2 - 2.0**-fraction_bits) * 2.0**top, 2.0 ** (1 - top), 2.0 ** (-top - fraction_bits))


# The bits of the exponent, and those after the point.
_LAYOUTS = {"float64": (11, 52), "float32": (8, 23), "bfloat16": (8, 7), "float16": (5, 10), "float8_e5m2": (5, 2)}
LIMITS = {dtype: _ieee(*bits) for dtype, bits in _LAYOUTS.items()}
LIMITS["float8_e4m3fn"] = _ieee(4, 3)._replace(largest=448.0)  # It has no infinity, and uses the room.

FLOAT16_MAX = LIMITS["float16"].largest
FLOAT16_TINY = 2.0**-24


def spacing(value: float, dtype: str) -> float:
    """The distance between the numbers of a format around a value."""
    exponent = math.frexp(max(abs(value), LIMITS[dtype].normal))[1] - 1
    return 2.0 ** (exponent - _LAYOUTS[dtype][1])


def rounded(value: float, dtype: str) -> float:
    step = spacing(value, dtype)
    return round(value / step) * step


def largest(dtype: str) -> float:
    """For a dtype of unknown range, that of a Python float."""
    return LIMITS.get(dtype, LIMITS["float64"]).largest
