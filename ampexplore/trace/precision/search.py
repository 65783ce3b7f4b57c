"""Runs the code until it has the fewest call sites to keep in float32, and confirms them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from ...analysis import search as plan
from ...analysis.accuracy import half_dtypes, power_of_two
from ...model.accuracy import CallSite, ScaleRange
from ...model.recording import Recording
from ...model.repair import DEFAULT_BOUNDS, Alternative, Errors, Patch, Result
from ..program.program import Program
from ..replay.interceptors import AllInBfloat16, AllInFloat32, NoisyWeights
from ..replay.rerun import Rerun, outputs_in, rerun
from ..replay.sites import Locator
from ..stats.distance import relative_error, total_norm
from .measure import Measurement, fault_of, with_fair_scale
from .patch_builder import PatchBuilder
from .patch_targets import Owners, Reached
from .trial import Trial

_SENSITIVITY_FACTOR = 3
_KEPT_FOR_CONFIRMING = 4  # Runs: two for the pasted code, two for simpler cures.


class _OutOfRuns(Exception):
    pass


@dataclass(slots=True)
class _Verdict:
    """`sites` are the `chosen` ones, and those that would raise without a pin of their own."""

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
        self._tolerances, self._max_runs, self._report = tolerances, max_runs, report
        halves = half_dtypes(recording) or {recording.settings.dtype}
        self._dtype = "bfloat16" if "bfloat16" in halves else "float16"
        self._bounds = self._bounds_for(self._dtype)
        self._sensitivity: Errors | None = None
        values = (value for node in recording.stages["eager"].nodes for value in node.inputs)
        self._has_weights = any(value.role == "parameter" for value in values)
        self._locator, self._owners = Locator(program), Owners(self._program)
        self._runs, self._limit = 0, max_runs - min(_KEPT_FOR_CONFIRMING, max_runs // 4)
        self._verdicts: dict[frozenset[CallSite], _Verdict] = {}
        self._measured: tuple[list[CallSite], plan.Leads] | None = None
        self._found: _Verdict | None = None
        self._loss_scales: ScaleRange | None = None

    def run(
        self, output: Any, exception: Exception | None, write_code: Callable[[list[Patch]], str]
    ) -> tuple[Result, PatchBuilder]:
        """The capture's own `output` and `exception` spare a run where there are no gradients."""
        self._spend("float32")
        self._reference = rerun(self._program, self._recording, widening := AllInFloat32())
        self._reference.output = None
        fault = fault_of(self._reference)
        if (self._reference.gradients or self._recording.fused_dropout) and not fault:
            self._spend("mixed precision")
            before = self._errors(rerun(self._program, self._recording))
        else:
            before = self._errors(Rerun(outputs=outputs_in(output), exception=exception))
        result = Result("float32 is bad" if fault else "healthy", self._bounds, before, before)
        result.fault, result.leak = fault, widening.leak
        result.compared_nothing = not (fault or self._reference.outputs or self._reference.gradients)
        if not fault and not before.meets(self._bounds):
            self._search(result)
        patch_builder = PatchBuilder(result, self._found.reached if self._found else {}, self._owners, self._locator)
        if result.ending not in ("healthy", "float32 is bad"):
            self._limit = self._max_runs
            with suppress(_OutOfRuns):
                if self._found:
                    result.code_errors = self._errors(
                        patch_builder.write_and_run(self._recording, write_code, self._spend)
                    )
                self._try_alternatives(result)
        if self._bounds != result.bounds:
            result.bounds, result.sensitivity = self._bounds, self._sensitivity
        result.runs = self._runs
        return result, patch_builder

    def _search(self, result: Result) -> None:
        try:
            if self._meets(result.before, []):
                return
            result.ending, result.minimal = "nothing helps", False
            is_lean = self._grow()
            if self._found:
                chosen = self._found.chosen
                plan.shrink(chosen, self._suffices, 1 if is_lean else max(1, len(chosen) // 2))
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
            ranked = plan.ranking(measured, self._bounds)
            ranked, chosen = [site for site in ranked if site not in verdict.sites], verdict.chosen
            sizes = plan.sizes(measured.accuracy, self._bounds, len(ranked))
            if not ranked:
                return False
            for size in sizes:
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
        self._spend("float32 with rounded weights")
        noisy = NoisyWeights(getattr(torch, self._dtype))
        self._sensitivity = self._errors(rerun(self._program, self._recording, noisy))
        wider = self._bounds_for(self._dtype, self._sensitivity)
        if self._sensitivity.excess(self._bounds) < math.inf and errors.meets(wider):
            few = self._trial(chosen + plan.few_suspects(self._measure(chosen))).errors
            if few.excess(self._bounds) > errors.excess(self._bounds) / _SENSITIVITY_FACTOR:
                self._bounds = wider

    def _measure(self, sites: list[CallSite]) -> plan.Leads:
        if not self._measured or self._measured[0] != sites:
            self._spend("measuring each call", runs=2)
            measured = Measurement(self._program, self._recording, sites, lambda _: None)
            self._measured = sites, plan.Leads(measured.accuracy, measured.pin_for, measured.deciders)
        return self._measured[1]

    def _trial(self, chosen: list[CallSite], rescues: bool = False) -> _Verdict:
        if known := self._verdicts.get(frozenset(chosen)):
            return known
        sites = chosen
        while True:
            self._spend("looking for overflows" if rescues else f"sites in float32: {len(sites)}")
            trial = Trial(self._locator, sites, self._owners, rescues)
            errors = self._errors(rerun(self._owners.tracking(self._program), self._recording, trial))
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
            self._spend(change)
            swap = AllInBfloat16(devices) if "dtype" in settings else None
            errors = self._errors(rerun(self._program.variant(**settings), self._recording, swap))
            if not errors.raised:
                ok = errors.meets(self._bounds_for("bfloat16" if swap else self._dtype))
                ok = ok or (errors.meets(self._bounds) and not errors.vanished)
                result.alternatives.append(Alternative(change, ok, *errors[:2]))

    def _simpler_cures(self, before: Errors) -> Iterator[tuple[str, dict[str, Any]]]:
        settings, is_float16 = self._program.settings, "float16" in half_dtypes(self._recording)
        if before.rel_error <= self._bounds.rel_error and not self._reference.ran_own_backward:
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

    def _errors(self, run: Rerun) -> Errors:
        reference = self._reference
        gradients = relative_error(run.gradients, reference.gradients) if reference.gradients else None
        if run.exception:
            outputs = relative_error(run.outputs, reference.outputs) if run.outputs else math.inf
            return Errors(outputs, gradients and math.inf, type(run.exception).__name__)
        vanished = (gradients or 0) > 0.5 and total_norm(run.gradients) < total_norm(reference.gradients) / 2
        return Errors(relative_error(run.outputs, reference.outputs), gradients, vanished=vanished)

    def _bounds_for(self, dtype: str, sensitivity: Errors | None = None) -> Errors:
        """The user's tolerances, or else the defaults, widened for a model's sensitivity."""
        floors = sensitivity[:2] if sensitivity else (0.0, 0.0)
        outputs, gradients = (
            given or max(default or 0.0, _SENSITIVITY_FACTOR * (floor or 0.0))
            for given, default, floor in zip(self._tolerances, DEFAULT_BOUNDS[dtype][:2], floors, strict=True)
        )
        return Errors(outputs, gradients)

    def _spend(self, doing: str, runs: int = 1) -> None:
        if self._runs + runs > self._limit:
            raise _OutOfRuns
        self._runs += runs
        self._report(f"run {self._runs} of at most {self._max_runs}, {doing}")
