"""Arithmetic on the projected rows of sketches."""

from __future__ import annotations

import math

import numpy as np

_MOST_NEIGHBOURS = 48
_SPREAD = 4  # One row may be this much further off than all together.


def squares(rows: np.ndarray) -> float:
    """Of the finite rows."""
    wide = rows.astype(np.float64).ravel()
    total = float(wide @ wide)
    return total if math.isfinite(total) else float(np.square(wide[np.isfinite(wide)]).sum())


def apart(x: np.ndarray, y: np.ndarray) -> float | None:
    """The squared distance. None if rows are missing (NaN), and infinite if only one side has a broken row (inf)."""
    if np.isfinite(x[:, 0]).all() and np.isfinite(y[:, 0]).all():
        return squares(x - y)
    if np.isnan(x).any() or np.isnan(y).any():
        return None
    sound = np.isfinite(x[:, 0])
    return squares(x[sound] - y[sound]) if (sound == np.isfinite(y[:, 0])).all() else math.inf


def ratio(difference: float, size: float) -> float:
    return math.sqrt(difference / size) if 0 < difference < math.inf and size else math.inf if difference else 0.0


def gap(x: np.ndarray, y: np.ndarray) -> float | None:
    """Relative to `x`, or if that is all zeros to `y`."""
    difference = apart(x, y)
    return None if difference is None else ratio(difference, squares(x) or squares(y))


def agree(x: np.ndarray, y: np.ndarray, tolerance: float) -> bool:
    return x.shape == y.shape and (found := gap(x, y)) is not None and found <= tolerance


class Pool:
    """Finds rows among many, by a binary search on their first projection."""

    def __init__(self, rows: np.ndarray, among: np.ndarray | None = None) -> None:
        usable = np.arange(len(rows)) if among is None else among
        usable = usable[np.isfinite(rows[usable, 0])]
        self._keys, first = np.unique(rows[usable, 0], return_index=True)
        self._rows, self._positions = rows, usable[first]

    def find(self, rows: np.ndarray, tolerance: float) -> np.ndarray:
        """The position of a row that agrees with each of these, or -1."""
        found = np.full(len(rows), -1)
        if not len(self._keys) or not len(rows):
            return found
        sizes = np.linalg.norm(rows, axis=1)
        reach = _SPREAD * tolerance * np.maximum(sizes, math.sqrt(squares(rows) / len(rows)))
        start, waiting = np.searchsorted(self._keys, rows[:, 0]), np.flatnonzero(np.isfinite(sizes))
        for step in range(_MOST_NEIGHBOURS):
            in_reach = np.zeros(len(waiting), bool)
            for offset in (step, -step - 1):
                near = (start[waiting] + offset).clip(0, len(self._keys) - 1)
                in_reach |= np.abs(self._keys[near] - rows[waiting, 0]) <= reach[waiting]
                other = self._positions[near]
                fits = np.linalg.norm(self._rows[other] - rows[waiting], axis=1) <= reach[waiting]
                fits &= found[waiting] < 0
                found[waiting[fits]] = other[fits]
            if not len(waiting := waiting[in_reach & (found[waiting] < 0)]):
                break
        return found
