"""Marks the ops whose kernels on the real device may differ from the CPU's."""

from __future__ import annotations

from ..model.graph import Stage
from ..model.recording import Recording


def mark(stage: Stage, recording: Recording) -> None:
    """Called once for each stage, before its casts are explained."""
