"""Sketches in files: one row of numbers for a whole tensor, as text."""

from __future__ import annotations

import base64
import binascii
from dataclasses import replace
from functools import lru_cache

import numpy as np

from ...model.sketches import Sketch, SketchedRun, Sketches
from .side import Runs

_NUMBERS = 16


def packed(runs: Runs, float64: SketchedRun | None) -> Sketches:
    given, compiled = _packed(runs.given, runs.float32), runs.compiled and _packed(runs.compiled, runs.float32)
    return Sketches(given, _packed(runs.float32), float64 and _packed(float64), compiled)


def _packed(run: SketchedRun, float32: SketchedRun | None = None) -> SketchedRun:
    values = []
    for value, wide in zip(run.values, run.counterparts(float32 or run), strict=True):
        rows = _text(value.rows, wide.rows if wide else None)
        gradient = _text(value.gradient, wide.gradient if wide else None)
        values.append(replace(value, packed=rows, packed_gradient=gradient))
    return replace(run, values=values)


def _text(rows: np.ndarray | None, in_float32: np.ndarray | None) -> str:
    """Rows that have inf or NaN in float32 too are left out, so that they do not hide the others."""
    if rows is None:
        return ""
    is_broken = ~np.isfinite(rows[:, 0])
    if in_float32 is not None and len(in_float32) == len(rows) and not is_broken.all():
        rows = np.where((is_broken & ~np.isfinite(in_float32[:, 0]))[:, None], 0, rows)
    with np.errstate(all="ignore"):
        row = (np.tile(rows, _NUMBERS // rows.shape[1]) * _weights(len(rows))).sum(0).astype("<f4")
    return base64.b64encode((row if np.isfinite(row).all() else np.full_like(row, np.inf)).tobytes()).decode()


@lru_cache(maxsize=16)
def _weights(count: int) -> np.ndarray:
    return np.random.RandomState(2).standard_normal((count, _NUMBERS)) / 2**0.5


def unpacked(run: SketchedRun) -> SketchedRun:
    return replace(run, values=[_with_rows(value, position) for position, value in enumerate(run.values)])


def _with_rows(saved: Sketch, position: int) -> Sketch:
    value = replace(saved)
    value.rows, value.gradient = _row(saved.packed), _row(saved.packed_gradient)
    has_axis = value.axis == -1 or 0 <= value.axis < len(value.shape)
    if value.rows is None or not has_axis or not all(0 <= operand < position for operand in value.operands):
        raise ValueError(f"The sketch of value {position} is damaged. Save the capture again.")
    return value


def _row(text: str) -> np.ndarray | None:
    try:
        data = base64.b64decode(text, validate=True)
    except binascii.Error:
        return None
    return np.frombuffer(data, "<f4").reshape(1, -1) if len(data) == 4 * _NUMBERS else None
