"""The arithmetic of floating-point formats, and how numbers are written in findings."""

from __future__ import annotations

import math

HALVES = ("float16", "bfloat16")
FLOAT16_MAX = 65504.0
FLOAT16_TINY = 2.0**-24

# The bits after the point, and the exponent of the least normal number.
_LAYOUTS = {"float16": (10, -14), "bfloat16": (7, -126), "float32": (23, -126), "float64": (52, -1022)}


def spacing(value: float, dtype: str) -> float:
    """The distance between the numbers of a format around a value."""
    digits, least = _LAYOUTS[dtype]
    return 2.0 ** (max(math.frexp(value)[1] - 1 if value else least, least) - digits)


def rounded(value: float, dtype: str) -> float:
    step = spacing(value, dtype)
    return round(value / step) * step


def largest(dtype: str) -> float:
    digits, least = _LAYOUTS.get(dtype, _LAYOUTS["float64"])
    return (2 - 2.0**-digits) * 2.0 ** (1 - least)


def figure(value: float) -> str:
    return f"{value:,.0f}" if 100 <= abs(value) < 1e6 else f"{value:.3g}"


def percent(share: float) -> str:
    if share > 100:
        return "over 10,000%"
    return f"{share:,.0%}" if share >= 0.1 else f"{share * 100:.2g}%" if share >= 1e-5 else "0%"


def listing(items: list[str], most: int = 3) -> str:
    """As "a, b and c", or "a, b, c and 9 more"."""
    items = list(dict.fromkeys(items))
    if len(items) > most + 1:
        items = [*items[:most], f"{len(items) - most:,} more"]
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))
