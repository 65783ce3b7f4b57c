"""Runs a model with layers in cheap formats: as they are given, or as many as a tolerance allows."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..analysis import plans
from ..analysis.accuracy import about_left_narrow
from ..analysis.search import find_boundary
from ..diagnose.batches import Batches
from ..diagnose.fitting import CapturedBatch
from ..diagnose.reruns import Reruns
from ..diagnose.results import fault_of
from ..model.plan import SavedPlan, flop_shares
from ..rerun.rerun import Rerun, outputs_in
from .layers import FormatPlan, called_one_by_one
from .metrics import Metric, error_by
from .survey import survey

_DEFAULT_RUNS = 14  # For each batch.


class _Tried(NamedTuple):
    """`error` is that of the worst `output`. `unreached` are the planned layers that no batch rounded."""

    formats: dict[str, str]
    error: float
    grad_error: float | None
    output: str
    unreached: list[str]

    def is_within(self, tolerance: float, grad_tolerance: float | None) -> bool:
        return self.error <= tolerance and (self.grad_error or 0) <= (grad_tolerance or math.inf)


class Planner:
    """Making it runs each batch in float32, and the first once more to survey its layers."""

    def __init__(
        self, batches: Sequence[CapturedBatch], offered: list[str], metric: Metric, report: Callable[[str], None]
    ) -> None:
        self._metric, self._report, self._spent = metric, report, 0
        self._reruns = Batches(batches, self._count).reruns
        for index, reruns in enumerate(self._reruns):
            reruns.program.history.float32_run = None  # It lacks what the code returned, which a metric may want.
            if fault := fault_of(reruns.reference):
                where = f" on inputs[{index - 1}]" * bool(index)
                raise ValueError(f"There is nothing to compare with: the float32 run{where} {fault}.")
        first, reruns = batches[0], self._reruns[0]
        self.program = reruns.program
        if not (reruns.reference.outputs or reruns.reference.gradients):
            raise ValueError("The code returns no tensor, so the error of a format cannot be measured.")
        as_captured = Rerun(outputs_in(first.output), exception=first.exception, returned=first.output)
        reruns.check_repeats(reruns.reference, as_captured)
        self._before = error_by(metric, as_captured, reruns).error
        layers, self._is_weighed = survey(reruns, offered, metric == "kl")
        named = "relative L2 error" if metric is None else "KL divergence" if metric == "kl" else "metric"
        self.plan = SavedPlan(offered, layers, metric=named)

    def what_if(self, formats: dict[str, str]) -> SavedPlan:
        tried = self._try(formats)
        return self._conclude(tried, ok=math.isfinite(tried.error + (tried.grad_error or 0)))

    def search(self, tolerance: float, grad_tolerance: float | None, max_runs: int | None) -> SavedPlan:
        """Find the cheapest plan whose real run is within the tolerances.

        It bisects the plans that save the most for their estimated error. The last of them has no cheap layer.
        """
        self.plan.tolerance = tolerance
        self.plan.grad_tolerance = grad_tolerance
        batches = len(self._reruns)
        most_runs = max_runs or _DEFAULT_RUNS * batches
        frontier = plans.frontier(self.plan.layers, self.plan.offered)
        cheapest_first = frontier[::-1]
        last = len(frontier) - 1
        passed: list[_Tried] = []

        def passes(index: int) -> bool:
            tried = self._try(cheapest_first[index].formats())
            is_within = tried.is_within(tolerance, grad_tolerance)
            if is_within:
                passed.append(tried)
            return is_within

        def has_runs_left() -> bool:
            tries = 1 if passed else 2  # Until a plan has passed, one try is kept for the code as it is.
            return self._spent + tries * batches <= most_runs

        find_boundary(-1, last, passes, last - self._first_guess(frontier, tolerance), has_runs_left)
        if passed:
            return self._conclude(passed[-1], ok=True)
        plain = self._try({})
        return self._conclude(plain, plain.is_within(tolerance, grad_tolerance))

    def _first_guess(self, frontier: Sequence[plans.Choice], tolerance: float) -> int:
        """The index of the last plan whose estimated error is within the tolerance."""
        if not self._is_weighed or callable(self._metric):
            return len(frontier) // 2
        room = tolerance - self._before if self._metric == "kl" else tolerance**2 - self._before**2
        return sum(choice.squared_error <= room for choice in frontier) - 1

    def _try(self, formats: dict[str, str]) -> _Tried:
        errors, gradients, plan = [], [], FormatPlan(self.program, formats)
        for reruns in self._reruns:
            with called_one_by_one(plan.layers):
                run = reruns.run(f"{len(formats)} layers in cheap formats", plan)
            errors.append(error_by(self._metric, run, reruns))
            gradients.append(_grad_error(run, reruns))
            del run  # The next batch needs its memory.
        worst = max(errors)
        grad_error = max((error for error in gradients if error is not None), default=None)
        self.plan.trials.append((sum(flop_shares(self.plan.layers, formats).values()), worst.error))
        self.plan.grad_trials.append(grad_error)
        unreached = [module for module in formats if module not in plan.reached]
        return _Tried(formats, worst.error, grad_error, worst.output, unreached)

    def _conclude(self, tried: _Tried, ok: bool) -> SavedPlan:
        plan = self.plan
        plan.formats, plan.rel_error, plan.grad_error = tried.formats, tried.error, tried.grad_error
        plan.worst_output, plan.unreached, plan.runs = tried.output, tried.unreached, self._spent
        plan.ok = ok and plan.complete
        plan.notes = plans.notes(plan, self._before, len(self._reruns), self._is_weighed)
        reference = self._reruns[0].reference
        if reference.left_narrow:
            plan.notes.append(about_left_narrow(reference.left_narrow))
        return plan

    def _count(self, doing: str) -> None:
        self._spent += 1
        self._report(f"run {self._spent}, {doing}")


def _grad_error(run: Rerun, reruns: Reruns) -> float | None:
    """Of all gradients together. None if there are none, or if they are nothing but noise."""
    trial = reruns.judge.glance(run)
    return (
        math.inf if reruns.reference.gradients and (trial.failure or not trial.finite_gradients) else trial.grad_error
    )
