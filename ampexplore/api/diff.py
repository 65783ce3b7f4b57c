"""Compares two captures, or two stages."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..analysis.diff import BOTH_AOT_STAGES, StageSide, compare, stages_needed
from ..view import diff as view
from ..view import display
from .captured import Captured

if TYPE_CHECKING:
    import pandas as pd


class Diff:
    """Where two runs disagree. It is false if they agree, and a notebook shows it side by side."""

    def __init__(self, a: StageSide, b: StageSide) -> None:
        self._comparison = compare(a, b)
        self._recordings = (a.recording, b.recording)

    def table(self) -> pd.DataFrame:
        """One row per differing call: the causes in execution order, then their consequences.

        `cause` is the row that a consequence follows from. `attrs` holds `labels` and `notes`.
        """
        return view.as_table(self._comparison)

    def __len__(self) -> int:
        return len(self._comparison.differences)

    def _blocks(self) -> list[display.DisplayBlock]:
        return view.blocks(self._comparison, self._recordings)

    def __repr__(self) -> str:
        return display.as_text(self._blocks())

    def _repr_html_(self) -> str:
        return display.as_html(self._blocks())


def side(run: Captured, name: str = "eager") -> StageSide:
    if name != BOTH_AOT_STAGES:
        run.checked(name)
    for needed in stages_needed(name, run.recording.settings.mode):
        run.stage(needed)
    return StageSide(run.recording, name)
