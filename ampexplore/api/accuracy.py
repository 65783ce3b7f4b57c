"""`Capture.accuracy` and `Capture.gradient_errors`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..model.accuracy import Accuracy
from ..view.accuracy import gradient_table, site_table
from .captured import Captured

if TYPE_CHECKING:
    import pandas as pd


def accuracy(run: Captured) -> pd.DataFrame:
    return site_table(measured(run, "accuracy()"))


def gradient_errors(run: Captured) -> pd.DataFrame:
    if (mode := run.recording.settings.mode) != "train":
        raise ValueError(f"gradient_errors() needs a capture with mode='train', and this one has mode={mode!r}.")
    return gradient_table(measured(run, "gradient_errors()"))


def measured(run: Captured, work: str) -> Accuracy:
    """Measured once. A saved or released capture still has it; a stale one raises all the same."""
    if run.recording.accuracy and not run.program:
        return run.recording.accuracy
    program = run.runnable(work)

    from ..trace.precision.measure import measure

    return measure(program, run.recording)
