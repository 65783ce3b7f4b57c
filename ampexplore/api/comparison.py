"""Compares the values of two captures."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .. import progress
from ..analysis.compare import verdict
from ..analysis.compare.side import Runs
from ..errors import resting_on_torch
from ..model.comparison import Cause, Compared, Letter, Place, Verdict
from ..view import comparison as view
from .captured import Captured

if TYPE_CHECKING:
    import pandas as pd


class Comparison:
    """Whether two runs differ by more than rounding, why, and where they first part. Made by `compare`."""

    def __init__(self, found: Compared) -> None:
        self._found = found

    @property
    def verdict(self) -> Verdict:
        """ "identical", "rounding" (the gap is ordinary for these formats) or "differs"."""
        return self._found.verdict

    @property
    def cause(self) -> Cause | None:
        """If they differ: "inputs", "weights", "random", "logic", "precision", "compiler" or "unknown"."""
        return self._found.cause

    @property
    def places(self) -> list[Place]:
        """Where they first part, on each `side` that has such a place: `module`, `call`, `file`, `line`, `phase`."""
        return list(self._found.places)

    @property
    def rel_error(self) -> float | None:
        """The L2 distance between the outputs, relative to those of a."""
        return self._found.rel_error

    @property
    def grad_error(self) -> float | None:
        """The same for all gradients together, or None if there are none to compare."""
        return self._found.grad_error

    @property
    def closer(self) -> Letter | None:
        """Which side is nearer to float32. None unless both compute the same."""
        return self._found.closer

    @property
    def notes(self) -> list[str]:
        """The verdict in sentences, and what could not be paired or run."""
        return list(self._found.notes)

    def table(self) -> pd.DataFrame:
        """One row per pair of values, in order, with its `gap` and the gap that rounding has `explained`."""
        return view.as_table(self._found)

    def __repr__(self) -> str:
        return view.as_text(self._found)


def compared(a: Captured, b: Captured) -> Comparison:
    with resting_on_torch("compare()"), progress.shown("Comparing") as report:
        return Comparison(verdict.compare(*_live(a, b, report)))


def _live(a: Captured, b: Captured, report: progress.Report) -> list[Runs]:
    from ..trace.compare.live import LiveRuns
    from ..trace.compare.sketcher import Known
    from ..trace.compare.wider import unrounded

    programs, known = [run.runnable("compare()") for run in (a, b)], Known()
    return [
        LiveRuns(
            mine, run.recording, lambda doing, side=side: report(f"{side}, {doing}"), known, unrounded(mine, other)
        )
        for side, run, mine, other in zip("ab", (a, b), programs, reversed(programs), strict=True)
    ]
