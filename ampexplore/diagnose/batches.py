"""Runs a plan on each batch that a repair must hold for, and gives the worst of their errors."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from ..analysis import verdict
from ..errors import NoRoom
from ..model.finding import Trial
from ..model.repair import Bounds, Errors
from ..rerun.plan import SitePlan
from ..runtime.program.program import Program
from .fitting import CapturedBatch
from .reruns import Reruns, as_comparable


class Batches:
    """Holds the `reruns` of each batch, the capture's own first.

    - `shortage`: why some plan could not run at all.
    - `has_only_noise`: on some batch, float32's gradients are zero but for rounding.
    """

    def __init__(self, batches: Sequence[CapturedBatch], announce: Callable[[str], None]) -> None:
        self.reruns = [
            Reruns(as_comparable(*batch[:2]), batch.recording, announce, compares_changes=False) for batch in batches
        ]
        self.has_only_noise = False
        self.locator = self.reruns[0].locator
        self.shortage: str | None = None

    def errors(
        self,
        doing: str,
        plan: Callable[[], SitePlan | None] = lambda: None,
        change: Callable[[Program], Program] = lambda program: program,
        stops_early: bool = True,
        dtype: str | None = None,
    ) -> Errors:
        """Run each batch under a new `plan`, with a `change` to its program, and give the worst errors.

        - `stops_early`: at the first batch that raises or ends in inf or NaN, since no other can do worse.
        - `dtype`: the format by which to judge, if the plan runs in another than the capture's.
        """
        found = []
        for reruns in self.reruns:
            try:
                judging = reruns.beside(reruns.reference, dtype=dtype) if dtype else reruns
                found.append(self.errors_of(judging.trial(doing, plan, change(reruns.program))))
            except NoRoom as no_room:
                if not reruns.program.room.computes_on_host:  # More room can still be made.
                    raise
                self.shortage = no_room.shortage.reason
                found.append(Errors(math.inf, raised="OutOfMemoryError"))
            if stops_early and _distance(found[-1]) == math.inf:
                break
        return worst(found)

    def errors_of(self, trial: Trial) -> Errors:
        self.has_only_noise |= verdict.has_only_noise(trial)
        output_error = trial.worst_output.error if trial.worst_output else 0.0
        if not trial.finite_outputs or (trial.failure and not trial.dtypes):
            output_error = math.inf
        has_gradients = bool(self.reruns[0].reference.gradients)
        is_broken = not trial.finite_gradients or (trial.failure is not None and has_gradients)
        grad_error = math.inf if is_broken else trial.grad_error
        return Errors(output_error, grad_error, trial.failure.kind if trial.failure else None, tuple(trial.off))


def worst(found: Sequence[Errors]) -> Errors:
    """Join the errors of one run for each batch, which come in the order of the batches."""
    return Errors(
        max(errors.rel_error for errors in found),
        max((errors.grad_error for errors in found if errors.grad_error is not None), default=None),
        next((errors.raised for errors in found if errors.raised), None),
        tuple(result for errors in found for result in errors.off),
        batch=max(range(len(found)), key=lambda index: _distance(found[index])),
    )


def _distance(errors: Errors) -> float:
    return max(errors.excess(Bounds()), errors.excess(Bounds(1, 10)))  # Where nothing is off, the figures decide.
