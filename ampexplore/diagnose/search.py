"""Runs the code until it has the fewest call sites to keep in float32, and confirms them."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from ..analysis import search as order
from ..analysis.accuracy import half_dtypes, power_of_two
from ..analysis.coarseness import breaks_in_a_kernel
from ..model.accuracy import CallSite, ScaleRange
from ..model.finding import Trial
from ..model.recording import Recording
from ..model.repair import Alternative, Bounds, Ending, Errors, Patch, Result
from ..model.thresholds import MENDED_WITHIN_ALLOWANCE
from ..rerun.rerun import Rerun, outputs_in
from ..rerun.widening import AllInBfloat16
from .batches import Batches, worst
from .fitting import CapturedBatch
from .growing_plan import GrowingPlan
from .judge import has_same_fault
from .measure import Measurement
from .patch_builder import PatchBuilder
from .patch_targets import PatchTargets, Reached
from .reruns import Reruns
from .results import fault_of

_ROOM_FOR_CHANCE = 1.5
_DEFAULT_RUNS = 60  # For each batch.
_KEPT_FOR_CONFIRMING = 4  # Runs of each batch: two for the pasted code, two for simpler cures.

# Gives the diff and the folder of an edit that keeps the sites in float32, if the callable passes the edited code.
FindPatch = Callable[[Reruns, Collection[CallSite], Callable[[], bool]], tuple[str, str | None] | None]


class Goal(NamedTuple):
    """The arguments of `Capture.repair`."""

    tolerance: float | None
    grad_tolerance: float | None
    margin: float
    max_runs: int | None


class _OutOfRuns(Exception):
    pass


class _Budget:
    """A search lowers `limit` by the runs that are needed `for_confirming` its result."""

    def __init__(self, most: int | None, batches: int, report: Callable[[str], None]) -> None:
        self.most, self._report = most or _DEFAULT_RUNS * batches, report
        self.spent, self.limit = 0, self.most
        self.for_confirming = min(_KEPT_FOR_CONFIRMING * batches, self.most // 4)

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
    """The first of `batches` is the capture's own."""

    def __init__(self, batches: Sequence[CapturedBatch], goal: Goal, report: Callable[[str], None]) -> None:
        self._given, self._goal, self._budget = batches, goal, _Budget(goal.max_runs, len(batches), report)
        self._batches = Batches(batches, self._budget.spend)
        self._reruns = self._batches.reruns[0]
        self._program = self._reruns.program
        self._recording = self._reruns.recording
        self._bounds = Bounds(goal.tolerance, goal.grad_tolerance)
        self._most_slack = math.inf  # More would let an error pass that a few sites are known to remove.
        self._suspects: list[CallSite] = []  # Those that the search for a line has found.
        self._owners = PatchTargets(self._program.variant())  # A Repair holds it, and must not hold the float32 run.
        self._verdicts: dict[frozenset[CallSite], _Verdict] = {}
        self._measured: tuple[tuple[list[CallSite], int], order.Measurements] | None = None
        self._found: _Verdict | None = None
        self._loss_scales: ScaleRange | None = None
        self._check_later: Callable[[], None] | None = None
        self._may_leave_range = True

    def run(self, write_code: Callable[[list[Patch]], str], find_patch: FindPatch) -> tuple[Result, PatchBuilder]:
        budget, result = self._budget, self._as_it_is()
        budget.limit = budget.most - budget.for_confirming
        if not result.fault and (self._goal.margin > 1 or not result.before.meets(self._bounds)):
            self._search(result)
        reached = self._found.reached if self._found else {}
        patch_builder = PatchBuilder(result, reached, self._owners, self._reruns.locator)
        if result.ending not in ("healthy", "float32 is bad", "no reference"):
            budget.limit = budget.most
            with suppress(_OutOfRuns):
                if self._found:
                    result.code_errors = patch_builder.write_and_run(self._batches, write_code)
                self._try_alternatives(result)
                if patch := find_patch(self._reruns, result.sites, self._passes_as_it_stands):
                    result.diff, result.folder = patch
        result.bounds = self._bounds
        result.runs, result.used_host = budget.spent, self._program.room.stores_on_host
        result.shortage = self._batches.shortage
        result.has_only_noise = self._batches.has_only_noise
        return result, patch_builder

    def _as_it_is(self) -> Result:
        """A capture's own output spares a run where there are no gradients."""
        found: list[Errors] = []
        for index, (batch, reruns) in enumerate(zip(self._given, self._batches.reruns, strict=True)):
            reference = reruns.reference
            fault, mixed = (
                fault_of(reference),
                Rerun(
                    outputs_in(batch.output),
                    exception=batch.exception,
                    padded=reference.padded,
                    unmasked=reference.unmasked,
                ),
            )
            if (reference.gradients or reruns.recording.fused_dropout) and not fault:
                reruns.keep(reference, mixed := reruns.mixed)
            if index == 0 and not (fault or mixed.is_rerun) and fault_of(mixed):
                self._check_later = partial(reruns.check_repeats, reference, replace(mixed))
            elif index == 0:
                with suppress(_OutOfRuns):  # Then none is left for a search either.
                    reruns.check_repeats(reference, mixed)
            try:
                trial = reruns.judge.glance(mixed) if fault else reruns.trial("running in mixed precision", run=mixed)
            except _OutOfRuns:
                trial = reruns.judge.glance(mixed)
            found.append(self._batches.errors_of(trial))
            clears_precision = bool(fault) and self._has_same_fault(reruns, mixed)
            # They would take the device's memory for the whole search.
            mixed.gradients, mixed.outputs, mixed.returned = {}, {}, None
            if fault:
                fault = f"on inputs[{index - 1}] {fault}" if index else fault
                break
        ending: Ending = "healthy"
        if fault:
            ending = "float32 is bad" if clears_precision else "no reference"
        result = Result(ending, self._bounds, worst(found), worst(found))
        result.fault, result.leak, result.left_narrow = fault, reference.leak, reference.left_narrow
        result.batches, result.margin = len(self._given), self._goal.margin
        result.compared_nothing = not (fault or reference.outputs or reference.gradients)
        return result

    @staticmethod
    def _has_same_fault(reruns: Reruns, as_captured: Rerun) -> bool:
        """A capture has kept no gradients, so a fault that is only in those costs a run."""
        reference = reruns.reference
        if breaks_in_a_kernel(reruns.recording):
            return False
        if as_captured.exception and (failure := reruns.recording.stages["eager"].failure):
            return has_same_fault(replace(as_captured, phase=failure.phase), reference)
        try:
            return has_same_fault(as_captured, reference) or has_same_fault(reruns.mixed, reference)
        except _OutOfRuns:
            return False

    def _search(self, result: Result) -> None:
        try:
            if self._goal.margin > 1 and result.before.excess(self._bounds) < math.inf:
                result.before = result.before._replace(tight=self._trial([]).errors.tight)
            if self._meets(result.before, []):
                result.ending = "nothing helps" if self._suspects else "healthy"
                return
            result.ending, result.minimal = "nothing helps", False
            # Looking for overflows waits for the device at each call, so it is spared where there can be none.
            is_finite = result.before.excess(self._bounds) < math.inf
            self._may_leave_range = not is_finite or any(_has_overflowed(batch.recording) for batch in self._given)
            is_lean = self._grow()
            if self._found:
                result.presumed = self._shrink(self._found, is_lean)
                result.minimal = not result.presumed
        except _OutOfRuns:
            result.ending = "out of runs"
        if self._found:
            result.ending, result.after = "repaired", self._found.errors
            result.sites = self._found.sites
            result.followers = len(set(result.sites) - set(self._found.chosen)) if not result.before.raised else 0
        else:
            tried = (verdict.errors for verdict in self._verdicts.values())
            result.best = min(tried, key=lambda errors: errors.excess(self._bounds), default=None)

    def _shrink(self, found: _Verdict, is_lean: bool) -> int:
        """How many sites were spared their run. Whoever gives `max_runs` gets a run for each."""
        if is_lean and self._goal.max_runs is None and (spared := order.between_their_like(found.chosen)):
            tried = (site for site in found.chosen if site not in spared)
            if not any(self._suffices([site for site in found.chosen if site != one]) for one in tried):
                return len(spared)
        chosen = (self._found or found).chosen
        order.shrink(chosen, self._suffices, 1 if is_lean else max(1, len(chosen) // 2))
        return 0

    def _grow(self) -> bool:
        """Add sites until they suffice. True if those that left their range did, which are likely all needed."""
        verdict = self._trial([], rescues=self._may_leave_range)
        if verdict.chosen and verdict.errors.meets(self._bounds):
            self._check_later = None  # Its overflows came again, and without them the results are float32's.
        if self._check_later:
            self._check_later()
        if self._suffices(verdict.chosen):
            return True
        while True:
            if self._suspects and not set(self._suspects) <= set(verdict.chosen):
                verdict = self._trial(list(dict.fromkeys(verdict.chosen + self._suspects)))
                if self._suffices(verdict.chosen):
                    return False
                continue
            measured = self._measure(verdict.sites, verdict.errors.batch)
            self._loss_scales = self._loss_scales or measured.accuracy.loss_scales
            ranking = order.ranking(measured, self._goal_for(verdict.errors), self._goal.margin)
            ranked = [site for site in ranking if site not in verdict.sites]
            if not ranked:
                return False
            chosen = verdict.chosen
            for size in order.sizes(measured.accuracy, self._goal_for(verdict.errors), len(ranked)):
                verdict = self._trial(chosen + ranked[:size])
                if self._suffices(verdict.chosen):
                    return False
                if not set(self._suspects) <= set(verdict.chosen):
                    break

    def _suffices(self, chosen: list[CallSite]) -> bool:
        """Whether these are a repair, and a smaller one than any so far."""
        verdict = self._trial(chosen)
        if self._meets(verdict.errors, verdict.chosen) and (
            not self._found or len(verdict.sites) <= len(self._found.sites)
        ):
            self._found = verdict
        return self._found is verdict

    def _meets(self, errors: Errors, chosen: list[CallSite]) -> bool:
        is_mild = not errors.meets(self._bounds) and errors.meets(self._bounds._replace(slack=math.inf))
        if is_mild and not self._found and set(self._suspects) <= set(chosen):
            self._weigh_mild_errors(errors, chosen)
        return errors.meets(self._bounds)

    def _weigh_mild_errors(self, errors: Errors, chosen: list[CallSite]) -> None:
        """A tolerable error is worth a repair only if a few lines remove it. Otherwise the bounds give way."""
        reruns = self._batches.reruns[errors.batch]
        culprit = reruns.culprit(Trial(deviations=list(filter(self._bounds.apply_to, errors.off))), chosen)
        sites = dict.fromkeys(CallSite.of(reruns.recording.by_id[node].call) for node in culprit.nodes)
        if further := [site for site in sites if site not in chosen]:
            self._suspects += further
            left = self._trial(chosen + further).errors.excess(self._bounds)
            if left <= max(1, MENDED_WITHIN_ALLOWANCE * errors.excess(self._bounds)):
                self._most_slack = min(
                    self._most_slack, errors.excess(self._bounds._replace(slack=1)) / _ROOM_FOR_CHANCE
                )
                return
            if chosen:
                del self._suspects[-len(further) :]
        # A little more than this run needs, since the next will round otherwise.
        needed = errors.excess(self._bounds._replace(slack=1))
        self._bounds = self._bounds._replace(slack=max(needed, min(_ROOM_FOR_CHANCE * needed, self._most_slack)))

    def _goal_for(self, errors: Errors) -> float:
        """The error that the outputs may keep."""
        allowances = [found.allowed for found in errors.off if found.kind == "output"]
        return self._bounds.tolerance or min(allowances, default=sys.float_info.max)

    def _measure(self, sites: list[CallSite], batch: int) -> order.Measurements:
        if not self._measured or self._measured[0] != (sites, batch):
            self._budget.spend("measuring each call", runs=2)
            reruns = self._batches.reruns[batch]
            found = Measurement(Reruns(reruns.program, reruns.recording, lambda _: None), sites, weighs_noise=False)
            self._measured = (sites, batch), order.Measurements(found.accuracy, found.dtype_from, found.deciders)
        return self._measured[1]

    def _trial(self, chosen: list[CallSite], rescues: bool = False) -> _Verdict:
        if not rescues and (known := self._verdicts.get(frozenset(chosen))):
            return known
        sites = chosen
        while True:
            doing = "looking for overflows" if rescues else f"sites in float32: {len(sites)}"
            trial, errors = self._run_with(sites, doing, rescues)
            if trial.rescued:  # Those calls ran twice, so this run proves nothing.
                return self._trial(chosen + trial.rescued)
            if len(trial.sites) == len(sites) or not (errors.raised or len(self._given) > 1):
                break
            # A checkpoint may have noticed that a call was made again, and earlier batches ran without these sites.
            sites = list(trial.sites)
        verdict = _Verdict(chosen, list(trial.used | trial.sites), errors, trial.reached)
        self._verdicts[frozenset(chosen)] = verdict
        return verdict

    def _run_with(self, sites: list[CallSite], doing: str, rescues: bool = False) -> tuple[GrowingPlan, Errors]:
        plan = GrowingPlan(self._reruns.locator, sites, self._owners, rescues, self._goal.margin)
        errors = self._batches.errors(doing, lambda: plan, self._owners.tracking, stops_early=not rescues)
        return plan, errors._replace(tight=plan.tight)

    def _passes_as_it_stands(self) -> bool:
        plan, errors = self._run_with([], "trying a patch")
        return errors.meets(self._bounds) and not plan.sites

    def _with_settings(self, doing: str, settings: dict[str, Any]) -> Errors:
        devices = self._program.settings.device, self._program.settings.rules
        return self._batches.errors(
            doing,
            lambda: self._reruns.plan(default=AllInBfloat16(devices)) if "dtype" in settings else None,
            lambda program: program.variant(**settings),
            dtype=settings.get("dtype"),
        )

    def _try_alternatives(self, result: Result) -> None:
        for change, settings in self._simpler_cures(result.before):
            errors = self._with_settings(change, settings)
            if not errors.raised:
                ok = errors.meets(self._bounds._replace(slack=math.inf))
                result.alternatives.append(Alternative(change, ok, *errors[:2]))

    def _simpler_cures(self, before: Errors) -> Iterator[tuple[str, dict[str, Any]]]:
        settings, is_float16 = self._program.settings, "float16" in half_dtypes(self._recording)
        is_forward_fine = before.rel_error <= self._goal_for(before) and not before.tight
        if is_forward_fine and not self._reruns.reference.ran_own_backward:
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


def _has_overflowed(recording: Recording) -> bool:
    """Minus infinity is a mask, unless float16 may have made it."""
    kinds = set(recording.evidence.specials.values())
    return bool(kinds - {"-inf"}) or (bool(kinds) and "float16" in half_dtypes(recording))
