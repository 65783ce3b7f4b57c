"""Sketches in files: one row of numbers for a whole tensor, as text."""

from __future__ import annotations

import base64
import binascii
from dataclasses import replace
from functools import lru_cache

import numpy as np

from ...model.recording import Recording
from ...model.sketches import Sketch, SketchedRun, Sketches
from .side import Runs

_NUMBERS = 16


class SavedRuns(Runs):
    def __init__(self, recording: Recording, sketches: Sketches) -> None:
        super().__init__(recording)
        self.given, self.float32 = _unpacked(sketches.given), _unpacked(sketches.float32)
        self.compiled = sketches.compiled and _unpacked(sketches.compiled)
        self._float64 = sketches.float64 and _unpacked(sketches.float64)

    def float64(self) -> SketchedRun | None:
        return self._float64


def packed(runs: Runs) -> Sketches:
    def pack(run: SketchedRun) -> SketchedRun:
        values = [
            replace(value, packed=_text(value.rows), packed_gradient=_text(value.gradient)) for value in run.values
        ]
        return replace(run, values=values)

    float64 = None if runs.float32.failure else runs.float64()
    return Sketches(
        pack(runs.given), pack(runs.float32), float64 and pack(float64), runs.compiled and pack(runs.compiled)
    )


def _text(rows: np.ndarray | None) -> str:
    if rows is None:
        return ""
    with np.errstate(all="ignore"):
        row = (np.tile(rows, _NUMBERS // rows.shape[1]) * _weights(len(rows))).sum(0).astype("<f4")
    return base64.b64encode((row if np.isfinite(row).all() else np.full_like(row, np.inf)).tobytes()).decode()


@lru_cache(maxsize=16)
def _weights(count: int) -> np.ndarray:
    return np.random.RandomState(2).standard_normal((count, _NUMBERS)) / 2**0.5


def _unpacked(run: SketchedRun) -> SketchedRun:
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
