"""Compares two captures, or two stages."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..analysis.diff import BOTH_AOT_STAGES, Side, compare, stages_needed
from ..view import diff as view
from .capture import Capture

if TYPE_CHECKING:
    import pandas as pd


def diff(a: Capture | tuple[Capture, str], b: Capture | tuple[Capture, str]) -> Diff:
    """List the calls whose dtypes, casts or success differ, each cause before its consequences.

    Calls are paired by their line and module, so the code may have been edited in between.

    Args:
        a, b: a capture, which stands for its eager stage, or `(capture, stage)`. The stage "aot"
            stands for AOTAutograd's forward and backward together.
    """
    return Diff(_side(a, "a"), _side(b, "b"))


class Diff:
    """Where two runs disagree. It is false if they agree, and a notebook shows it side by side."""

    def __init__(self, a: Side, b: Side) -> None:
        self._comparison, self._recordings = compare(a, b), (a.recording, b.recording)

    def table(self) -> pd.DataFrame:
        """One row per differing call: the causes in execution order, then their consequences.

        `cause` is the row that a consequence follows from. `attrs` holds `labels` and `notes`.
        """
        return view.as_table(self._comparison)

    def __len__(self) -> int:
        return len(self._comparison.differences)

    def __repr__(self) -> str:
        return view.as_text(self._comparison, self._recordings)

    def _repr_html_(self) -> str:
        return view.as_html(self._comparison, self._recordings)


def _side(given: object, argument: str) -> Side:
    run, name = given if isinstance(given, (tuple, list)) and len(given) == 2 else (given, "eager")
    if not isinstance(run, Capture) or not isinstance(name, str):
        found = f"({type(run).__name__}, {type(name).__name__})" if run is not given else type(run).__name__
        raise TypeError(f"{argument} must be a capture, or a pair such as (capture, 'aot'), not {found}.")
    if name != BOTH_AOT_STAGES:
        run._checked(name)
    for needed in stages_needed(name, run._recording.settings.mode):
        run._stage(needed)
    return Side(run._recording, name)
