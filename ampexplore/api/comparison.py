"""Compares the values of two captures."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from .. import progress
from ..comparing import verdict
from ..comparing.runs import SavedRuns
from ..errors import resting_on_torch
from ..model.comparison import Cause, Compared, Letter, Place, Verdict
from ..model.destination import check_destination, write_whole
from ..model.sketches import Sketches
from ..view import comparison as view
from ..view import display
from .captured import Captured

if TYPE_CHECKING:
    import pandas as pd


class Comparison:
    """Whether two runs differ by more than rounding, why, and where they first part. Made by `compare`."""

    def __init__(self, found: Compared) -> None:
        self._found = found

    @property
    def verdict(self) -> Verdict:
        """One of "identical", "rounding" (the gap is ordinary for these formats) or "differs"."""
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
        """The L2 distance between the sides in the worst output, relative to that of a."""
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

    def to_html(self, path: str | os.PathLike[str]) -> Path:
        """Write a page with the verdict, the plot and the source, which needs neither Python nor a network."""
        return write_whole(check_destination(path), view.as_page(self._found).encode("utf-8", "backslashreplace"))

    def __repr__(self) -> str:
        return view.as_text(self._found)

    def _repr_html_(self) -> str:
        return display.as_html(view.blocks(self._found))


def compared(a: Captured, b: Captured) -> Comparison:
    """A capture that can run again is compared with a file as if it had been saved too."""
    for letter, run in zip("ab", (a, b), strict=True):
        if not (run.program or run.recording.sketches):
            raise ValueError(
                f"Side {letter} has no values to compare, and cannot run again: {run.why_no_rerun}. Make it with "
                "ax.capture, and save it with save(path, sketches=True) if it must go through a file."
            )
    if not (a.program and b.program):
        return Comparison(verdict.compare(*(SavedRuns(run.recording, sketches(run)) for run in (a, b))))
    with resting_on_torch("compare()"), progress.shown("Comparing") as report:
        from ..comparing.live import both_sides
        from ..diagnose.fitting import fitted

        steps = [run.step("compare()") for run in (a, b)]
        return Comparison(fitted(lambda: verdict.compare(*both_sides(steps, report)), steps))


def sketches(run: Captured) -> Sketches:
    """Those of a loaded file, or new ones."""
    if run.recording.sketches and not run.program:
        return run.recording.sketches
    step = run.step("Sketching the values")
    with resting_on_torch("sketches=True"), progress.shown("Sketching") as report:
        from ..comparing.live import sketched
        from ..diagnose.fitting import fitted

        return fitted(lambda: sketched(step.program, step.recording, report), [step])
