"""`Capture.repair`, and what it gives."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from .. import progress
from ..model.recording import Recording
from ..model.repair import Result
from ..view import pasted
from ..view import repair as view
from .captured import Captured

_DEFAULT_RUNS = 60


class Repair:
    """The call sites to keep in float32. Made by `Capture.repair`.

    Attributes:
        ok: the code, with `sites` in float32, was run and was within tolerance.
        sites: each has `module`, `call`, `file` and `line`. Empty if nothing is wrong, or nothing helps.
        rel_error, grad_error: the relative L2 distance from float32 after the repair, of all outputs
            and of all gradients. `grad_error` is None where there are none.
        minimal: each site was left out in turn, and was needed.
        runs: how often the code ran.
        code: source that makes the repair with torch alone.
        alternatives: simpler cures that were tried, each with `change`, `ok`, `rel_error`, `grad_error`.
        notes: all that must be said about it, the verdict first.
    """

    def __init__(
        self, result: Result, recording: Recording, applier: Callable[[], AbstractContextManager[Any]]
    ) -> None:
        self.ok = result.ending in ("healthy", "repaired")
        self.sites, self.minimal, self.runs = result.sites, result.minimal and self.ok, result.runs
        self.rel_error, self.grad_error = result.after.rel_error, result.after.grad_error
        self.code = result.code or f"# Nothing to change: {'all is well' if self.ok else 'no repair was found'}.\n"
        self.alternatives = result.alternatives
        self.notes = [view.headline(result), *view.notes(result, recording)]
        self._rows, self._applier = view.rows(result, recording), applier

    @contextmanager
    def apply(self) -> Iterator[None]:
        """Within the block, the captured model or function runs repaired, on any inputs.

        Open your autocast region as usual. Keep backward in the block too, if it recomputes.
        """
        with self._applier():
            yield

    def __repr__(self) -> str:
        return view.text(self.notes[0], self._rows, self.notes[1:])

    def _repr_html_(self) -> str:
        return view.html(self.notes[0], self._rows, self.notes[1:], self.code)


def repair(run: Captured, tolerance: float | None, grad_tolerance: float | None, max_runs: int | None) -> Repair:
    for name, bound in (("tolerance", tolerance), ("grad_tolerance", grad_tolerance)):
        is_number = isinstance(bound, numbers.Real) and not isinstance(bound, bool)
        if bound is not None and not (is_number and 0 < bound < math.inf):
            raise ValueError(f"{name}= bounds a relative error, so it must be a positive number, not {bound!r}.")
    if max_runs is not None and not (isinstance(max_runs, numbers.Integral) and max_runs >= 2):
        raise ValueError(f"max_runs= must be a whole number, at least 2, not {max_runs!r}.")
    program, recording = run.runnable("repair()"), run.recording

    from ..trace.precision.search import Search

    with progress.shown("Repairing") as report:
        search = Search(program, recording, (tolerance, grad_tolerance), int(max_runs or _DEFAULT_RUNS), report)
        result, patch_builder = search.run(run.output, run.exception, partial(pasted.source, recording=recording))
    return Repair(result, recording, patch_builder.applied)
