"""`Capture.accuracy` and `Capture.gradient_errors`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..model.accuracy import Accuracy
from ..view.accuracy import gradient_table, site_table

if TYPE_CHECKING:
    import pandas as pd

    from .capture import Capture


def accuracy(run: Capture) -> pd.DataFrame:
    return site_table(measured(run, "accuracy()"))


def gradient_errors(run: Capture) -> pd.DataFrame:
    if (mode := run._recording.settings.mode) != "train":
        raise ValueError(f"gradient_errors() needs a capture with mode='train', and this one has mode={mode!r}.")
    return gradient_table(measured(run, "gradient_errors()"))


def measured(run: Capture, work: str) -> Accuracy:
    """Measured once. A saved or released capture still has it; a stale one raises all the same."""
    if run._recording.accuracy and not run._program:
        return run._recording.accuracy
    program = run._runnable(work)

    from ..trace.precision.measure import measure

    return measure(program, run._recording)
