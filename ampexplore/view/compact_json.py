"""Keeps the viewer's data small."""

from __future__ import annotations

import math
from typing import Any


def rounded(number: float | None) -> float | None:
    """Drop the digits that no view shows, which would be most of a report's size. JSON has no inf or NaN."""
    if number is None or not math.isfinite(number):
        return None
    if 100 <= abs(number) < 1e6:
        return float(f"{number:.0f}")
    short = float(f"{number:.3g}")
    return short if math.isfinite(short) else number  # Rounding up can pass the largest float.


def lean(**fields: Any) -> dict[str, Any]:
    """Make a dict without the fields that are None, False or empty. The number 0 stays."""
    return {name: item for name, item in fields.items() if item or (item == 0 and item is not False)}
