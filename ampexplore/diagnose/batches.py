"""Runs a plan on each batch that a repair must hold for, and gives the worst of their errors."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from ..errors import NoRoom
from ..model.repair import Errors
from ..rerun.plan import Plan
from ..runtime.program.program import Program
from .comparison import Comparison, with_fair_scale
from .fitting import Step


class Batches:
    """The first of `comparisons` is of the capture's own batch. `shortage`: why some plan could not run at all."""

    def __init__(self, batches: Sequence[Step], announce: Callable[[str], None]) -> None:
        self.comparisons = [Comparison(with_fair_scale(*batch[:2]), batch.recording, announce) for batch in batches]
        self.locator = self.comparisons[0].locator
        self.shortage: str | None = None

    def errors(
        self,
        doing: str,
        plan: Callable[[], Plan | None] = lambda: None,
        change: Callable[[Program], Program] = lambda program: program,
        stops_early: bool = True,
    ) -> Errors:
        """`stops_early`: at the first batch that raises or ends in inf or NaN, since no other can do worse."""
        found = []
        for runs in self.comparisons:
            try:
                found.append(runs.errors_of(runs.run(doing, plan(), change(runs.program))))
            except NoRoom as shortage:
                if not runs.program.room.computes_on_host:  # More room can still be made.
                    raise
                self.shortage = shortage.reason
                found.append(Errors(math.inf, raised="OutOfMemoryError"))
            if stops_early and _distance(found[-1]) == math.inf:
                break
        return worst(found)


def worst(found: Sequence[Errors]) -> Errors:
    """Of one run for each batch, in their order."""
    return Errors(
        max(errors.rel_error for errors in found),
        max((errors.grad_error for errors in found if errors.grad_error is not None), default=None),
        next((errors.raised for errors in found if errors.raised), None),
        any(errors.vanished for errors in found),
        batch=max(range(len(found)), key=lambda index: _distance(found[index])),
    )


def _distance(errors: Errors) -> float:
    return errors.excess(Errors(1, 10))  # Gradients are allowed about ten times the error of outputs.
