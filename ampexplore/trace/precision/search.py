"""Runs the code until it has the fewest call sites to keep in float32, and confirms them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from ...analysis import search as order
from ...analysis.accuracy import half_dtypes, power_of_two
from ...model.accuracy import CallSite, ScaleRange
from ...model.recording import Recording
from ...model.repair import Alternative, Errors, Patch, Result
from ...model.thresholds import THRESHOLDS
from ..program.program import Program
from ..replay.plan import Plan
from ..replay.rerun import Rerun, outputs_in
from ..replay.widening import AllInBfloat16, NoisyWeights
from .comparison import Comparison, with_fair_scale
from .growing_plan import GrowingPlan
from .judge import errors_of, fault_of
from .measure import Measurement
from .patch_builder import PatchBuilder
from .patch_targets import PatchTargets, Reached

_SENSITIVITY_FACTOR = 3
_KEPT_FOR_CONFIRMING = 4  # Runs: two for the pasted code, two for simpler cures.


class _OutOfRuns(Exception):
    pass


class _Budget:
    """Until `limit` is raised to `most`, a few runs are held back to confirm the result."""

    def __init__(self, most: int, report: Callable[[str], None]) -> None:
        self.most, self._report = most, report
        self.spent, self.limit = 0, most - min(_KEPT_FOR_CONFIRMING, most // 4)

    def spend(self, doing: str, runs: int = 1) -> None:
        if self.spent + runs > self.limit:
            raise _OutOfRuns
        self.spent += runs
        self._report(f"run {self.spent} of at most {self.most}, {doing}")


@dataclass(slots=True)
class _Verdict:
    """`sites` are the `chosen` ones, and those that would raise unless they ran in float32 too."""

    chosen: list[CallSite]
    sites: list[CallSite]
    errors: Errors
    reached: Reached


class Search:
    def __init__(
        self,
        program: Program,
        recording: Recording,
        tolerances: tuple[float | None, float | None],
        max_runs: int,
        report: Callable[[str], None],
    ) -> None:
        self._program, self._recording = with_fair_scale(program, recording), recording
        self._tolerances, self._budget = tolerances, _Budget(max_runs, report)
        halves = half_dtypes(recording) or {recording.settings.dtype}
        self._dtype = "bfloat16" if "bfloat16" in halves else "float16"
        self._bounds = self._bounds_for(self._dtype)
        self._sensitivity: Errors | None = None
        values = (value for node in recording.stages["eager"].nodes for value in node.inputs)
        self._has_weights = any(value.role == "parameter" for value in values)
        self._comparison = Comparison(self._program, recording, self._budget.spend)
        self._owners = PatchTargets(self._program.variant())  # A Repair holds it, and must not hold the float32 run.
        self._verdicts: dict[frozenset[CallSite], _Verdict] = {}
        self._measured: tuple[list[CallSite], order.Measurements] | None = None
        self._found: _Verdict | None = None
        self._loss_scales: ScaleRange | None = None

    def run(
        self, output: Any, exception: Exception | None, write_code: Callable[[list[Patch]], str]
    ) -> tuple[Result, PatchBuilder]:
        """The capture's own `output` and `exception` spare a run where there are no gradients."""
        runs, reference = self._comparison, self._comparison.reference
        fault, mixed = fault_of(reference), Rerun(outputs_in(output), exception=exception)
        if (reference.gradients or self._recording.fused_dropout) and not fault:
            runs.keep(reference, mixed := runs.mixed)
        with suppress(_OutOfRuns):  # Then none is left for a search either.
            runs.check_repeats(reference, mixed)
        before = errors_of(mixed, reference)
        mixed.gradients, mixed.outputs = {}, {}  # They would take the device's memory for the whole search.
        result = Result("float32 is bad" if fault else "healthy", self._bounds, before, before)
        result.fault, result.leak = fault, reference.leak
        result.compared_nothing = not (fault or reference.outputs or reference.gradients)
        if not fault and not before.meets(self._bounds):
            self._search(result)
        patch_builder = PatchBuilder(result, self._found.reached if self._found else {}, self._owners, runs.locator)
        if result.ending not in ("healthy", "float32 is bad"):
            self._budget.limit = self._budget.most
            with suppress(_OutOfRuns):
                if self._found:
                    result.code_errors = errors_of(patch_builder.write_and_run(runs, write_code), reference)
                self._try_alternatives(result)
        if self._bounds != result.bounds:
            result.bounds, result.sensitivity = self._bounds, self._sensitivity
        result.runs = self._budget.spent
        return result, patch_builder

    def _search(self, result: Result) -> None:
        try:
            if self._meets(result.before, []):
                return
            result.ending, result.minimal = "nothing helps", False
            is_lean = self._grow()
            if self._found:
                chosen = self._found.chosen
                order.shrink(chosen, self._suffices, 1 if is_lean else max(1, len(chosen) // 2))
                result.minimal = True
        except _OutOfRuns:
            result.ending = "out of runs"
        if self._found:
            result.ending, result.after = "repaired", self._found.errors
            result.sites = self._found.sites
            result.followers = len(set(result.sites) - set(self._found.chosen)) if not result.before.raised else 0
        else:
            tried = (verdict.errors for verdict in self._verdicts.values())
            result.best = min(tried, key=lambda errors: errors.excess(self._bounds), default=None)

    def _grow(self) -> bool:
        """Add sites until they suffice. True if those that left their range did, which are likely all needed."""
        verdict = self._trial([], rescues=True)
        if self._suffices(verdict.chosen):
            return True
        while True:
            measured = self._measure(verdict.sites)
            self._loss_scales = self._loss_scales or measured.accuracy.loss_scales
            ranked = [site for site in order.ranking(measured, self._bounds) if site not in verdict.sites]
            if not ranked:
                return False
            chosen = verdict.chosen
            for size in order.sizes(measured.accuracy, self._bounds, len(ranked)):
                verdict = self._trial(chosen + ranked[:size])
                if self._suffices(verdict.chosen):
                    return False

    def _suffices(self, chosen: list[CallSite]) -> bool:
        """Whether these are a repair, and a smaller one than any so far."""
        verdict = self._trial(chosen)
        if self._meets(verdict.errors, verdict.chosen) and (
            not self._found or len(verdict.sites) <= len(self._found.sites)
        ):
            self._found = verdict
        return self._found is verdict

    def _meets(self, errors: Errors, chosen: list[CallSite]) -> bool:
        if errors.vanished:
            return errors.meets(self._bounds_for(self._dtype))
        if self._sensitivity is None and 1 < errors.excess(self._bounds) < math.inf:
            self._allow_for_sensitivity(errors, chosen)
        return errors.meets(self._bounds)

    def _allow_for_sensitivity(self, errors: Errors, chosen: list[CallSite]) -> None:
        """Deep ReLU networks train well with gradients far from float32's, since any rounding flips units.

        So the default bounds give way, if rounding the weights alone does as much and no few sites are to blame.
        """
        if not self._has_weights or not errors.meets(self._bounds_for(self._dtype, Errors(math.inf, math.inf))):
            return
        noisy = self._comparison.plan(default=NoisyWeights(getattr(torch, self._dtype)))
        self._sensitivity = self._try("float32 with rounded weights", noisy)
        wider = self._bounds_for(self._dtype, self._sensitivity)
        if self._sensitivity.excess(self._bounds) < math.inf and errors.meets(wider):
            few = self._trial(chosen + order.few_suspects(self._measure(chosen))).errors
            if few.excess(self._bounds) > errors.excess(self._bounds) / _SENSITIVITY_FACTOR:
                self._bounds = wider

    def _measure(self, sites: list[CallSite]) -> order.Measurements:
        if not self._measured or self._measured[0] != sites:
            self._budget.spend("measuring each call", runs=2)
            measured = Measurement(Comparison(self._program, self._recording, lambda _: None), sites)
            self._measured = sites, order.Measurements(measured.accuracy, measured.dtype_from, measured.deciders)
        return self._measured[1]

    def _trial(self, chosen: list[CallSite], rescues: bool = False) -> _Verdict:
        if known := self._verdicts.get(frozenset(chosen)):
            return known
        sites = chosen
        while True:
            trial = GrowingPlan(self._comparison.locator, sites, self._owners, rescues)
            doing = "looking for overflows" if rescues else f"sites in float32: {len(sites)}"
            errors = self._try(doing, trial, self._owners.tracking(self._program))
            if trial.rescued:  # Those calls ran twice, so this run proves nothing.
                return self._trial(chosen + trial.rescued)
            if not errors.raised or len(trial.sites) == len(sites):
                break
            sites = list(trial.sites)  # A checkpoint may have noticed that a call was made again.
        verdict = _Verdict(chosen, list(trial.used | trial.sites), errors, trial.reached)
        self._verdicts[frozenset(chosen)] = verdict
        return verdict

    def _try_alternatives(self, result: Result) -> None:
        devices = self._program.settings.device, self._program.settings.rules
        for change, settings in self._simpler_cures(result.before):
            swap = self._comparison.plan(default=AllInBfloat16(devices)) if "dtype" in settings else None
            errors = self._try(change, swap, self._program.variant(**settings))
            if not errors.raised:
                ok = errors.meets(self._bounds_for("bfloat16" if swap else self._dtype))
                ok = ok or (errors.meets(self._bounds) and not errors.vanished)
                result.alternatives.append(Alternative(change, ok, *errors[:2]))

    def _simpler_cures(self, before: Errors) -> Iterator[tuple[str, dict[str, Any]]]:
        settings, is_float16 = self._program.settings, "float16" in half_dtypes(self._recording)
        if before.rel_error <= self._bounds.rel_error and not self._comparison.reference.ran_own_backward:
            if settings.backward_in_autocast:
                yield "backward_in_autocast=False", {"backward_in_autocast": False}
            if is_float16 and self._loss_scales and not before.raised:
                low, high = map(math.log2, self._loss_scales)
                # Overflow is the graver fault. Well above `low`, underflow costs nothing at all.
                scale = 2.0 ** min(high, max((low + high) // 2, min(high - 4, 16)))
                if scale != settings.loss_scale:
                    yield f"loss_scale={power_of_two(scale)}", {"loss_scale": scale}
        if is_float16:
            yield "bfloat16", {"dtype": "bfloat16"}

    def _try(self, doing: str, plan: Plan | None, program: Program | None = None) -> Errors:
        return errors_of(self._comparison.run(doing, plan, program), self._comparison.reference)

    def _bounds_for(self, dtype: str, sensitivity: Errors | None = None) -> Errors:
        """The user's tolerances, or else the defaults, widened for a model's sensitivity."""
        defaults = THRESHOLDS[dtype].tolerance, THRESHOLDS[dtype].grad_tolerance
        floors = sensitivity[:2] if sensitivity else (0.0, 0.0)
        outputs, gradients = (
            given or max(default, _SENSITIVITY_FACTOR * (floor or 0.0))
            for given, default, floor in zip(self._tolerances, defaults, floors, strict=True)
        )
        return Errors(outputs, gradients)
