"""Compares two captures, or two stages."""

from __future__ import annotations

from ..analysis.diff import BOTH_AOT_STAGES, Side, stages_needed
from .capture import Capture
from .comparison import Diff


def diff(a: Capture | tuple[Capture, str], b: Capture | tuple[Capture, str]) -> Diff:
    """List the calls whose dtypes, casts or success differ, each cause before its consequences.

    Calls are paired by their line and module, so the code may have been edited in between.

    Args:
        a, b: a capture, which stands for its eager stage, or `(capture, stage)`. The stage "aot"
            stands for AOTAutograd's forward and backward together.
    """
    return Diff(_side(a, "a"), _side(b, "b"))


def _side(given: object, argument: str) -> Side:
    run, name = given if isinstance(given, (tuple, list)) and len(given) == 2 else (given, "eager")
    if not isinstance(run, Capture) or not isinstance(name, str):
        found = f"({type(run).__name__}, {type(name).__name__})" if run is not given else type(run).__name__
        raise TypeError(f"{argument} must be a capture, or a pair such as (capture, 'aot'), not {found}.")
    if name != BOTH_AOT_STAGES:
        run._captured.checked(name)
    for needed in stages_needed(name, run._captured.recording.settings.mode):
        run._captured.stage(needed)
    return Side(run._captured.recording, name)
