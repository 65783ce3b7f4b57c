"""The search behind `repair()`: it finds the fewest call sites to keep in float32, and confirms them.

1. The code as it is gets judged against float32. If it meets the bounds, or float32 fails too, the search ends.
2. Sites are added until a run meets the bounds: first those that overflow, then those that `accuracy()` ranks highest.
3. Each site that the repair does not need is removed again.
4. The code to paste gets a run, and so do simpler cures and a patch of the source.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from ..analysis import repair_order as order
from ..analysis.accuracy import half_dtypes, power_of_two
from ..analysis.coarseness import breaks_in_a_kernel
from ..analysis.search import prune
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

_ROOM_FOR_CHANCE = 1.5  # Another run rounds otherwise, and its error may be so many times as large.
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
    """Counts the runs, and raises beyond `limit`. While searching, that is `most` less those `for_confirming`."""

    def __init__(self, most: int | None, batches: int, report: Callable[[str], None]) -> None:
        self._report = report
        self.most = most or _DEFAULT_RUNS * batches
        self.limit = self.most
        self.spent = 0
        self.for_confirming = min(_KEPT_FOR_CONFIRMING * batches, self.most // 4)

    def spend(self, doing: str, runs: int = 1) -> None:
        if self.spent + runs > self.limit:
            raise _OutOfRuns
        self.spent += runs
        self._report(f"run {self.spent} of at most {self.most}, {doing}")


@dataclass(slots=True)
class _Attempt:
    """How the code ran with `sites` in float32: the `chosen` ones, and those that would raise unless they were too."""

    chosen: list[CallSite]
    sites: list[CallSite]
    errors: Errors
    reached: Reached


class RepairSearch:
    """One search for a repair that holds on all `batches`, of which the first is the capture's own."""

    def __init__(self, batches: Sequence[CapturedBatch], goal: Goal, report: Callable[[str], None]) -> None:
        self._given = batches
        self._goal = goal
        self._budget = _Budget(goal.max_runs, len(batches), report)
        self._batches = Batches(batches, self._budget.spend)
        self._reruns = self._batches.reruns[0]
        self._program = self._reruns.program
        self._recording = self._reruns.recording
        self._bounds = Bounds(goal.tolerance, goal.grad_tolerance)
        self._most_slack = math.inf  # More would let an error pass that a few sites are known to remove.
        self._suspects: list[CallSite] = []  # Those that the search for a line has found.
        self._owners = PatchTargets(self._program.variant())  # A Repair holds it, and must not hold the float32 run.
        self._attempts: dict[frozenset[CallSite], _Attempt] = {}
        self._measured: tuple[tuple[list[CallSite], int], order.Measurements] | None = None
        self._smallest: _Attempt | None = None  # Of those that meet the bounds.
        self._loss_scales: ScaleRange | None = None
        self._check_later: Callable[[], None] | None = None

    def run(self, write_code: Callable[[list[Patch]], str], find_patch: FindPatch) -> tuple[Result, PatchBuilder]:
        """Search, and confirm what was found. `write_code` makes the source to paste."""
        budget = self._budget
        result = self._as_it_is()
        budget.limit = budget.most - budget.for_confirming
        if not result.fault and (self._goal.margin > 1 or not result.before.meets(self._bounds)):
            self._search(result)
        reached = self._smallest.reached if self._smallest else {}
        patch_builder = PatchBuilder(result, reached, self._owners, self._reruns.locator)
        if result.ending not in ("healthy", "float32 is bad", "no reference"):
            budget.limit = budget.most
            with suppress(_OutOfRuns):
                if self._smallest:
                    result.code_errors = patch_builder.write_and_run(self._batches, write_code)
                self._try_alternatives(result)
                if patch := find_patch(self._reruns, result.sites, self._passes_as_it_stands):
                    result.diff, result.folder = patch
        result.bounds = self._bounds
        result.runs = budget.spent
        result.used_host = self._program.room.stores_on_host
        result.shortage = self._batches.shortage
        result.has_only_noise = self._batches.has_only_noise
        return result, patch_builder

    def _as_it_is(self) -> Result:
        """Judge the code with no site in float32, on each batch up to the first whose float32 run has a fault."""
        found: list[Errors] = []
        ending: Ending = "healthy"
        for index, (batch, reruns) in enumerate(zip(self._given, self._batches.reruns, strict=True)):
            reference = reruns.reference
            fault = fault_of(reference)
            # The capture's own output spares a run, unless there are gradients or it has dropout that reruns lack.
            mixed = Rerun(outputs_in(batch.output), exception=batch.exception, intended=reference.intended)
            if not fault and (reference.gradients or reruns.recording.fused_dropout):
                mixed = reruns.mixed
                reruns.keep(reference, mixed)
            if index == 0:
                self._check_repeats(mixed, can_wait=not (fault or mixed.is_rerun))
            if fault:
                found.append(self._batches.errors_of(reruns.judge.glance(mixed)))
                ending = "float32 is bad" if self._has_same_fault(reruns, mixed) else "no reference"
            else:
                found.append(self._batches.errors_of(_judged_within_budget(reruns, mixed)))
            # They would take the device's memory for the whole search.
            mixed.gradients, mixed.outputs, mixed.returned = {}, {}, None
            if fault:
                break
        result = Result(ending, self._bounds, worst(found), worst(found))
        result.fault = f"on inputs[{index - 1}] {fault}" if fault and index else fault
        result.leak = reference.leak
        result.left_narrow = reference.left_narrow
        result.batches = len(self._given)
        result.margin = self._goal.margin
        result.compared_nothing = not (fault or reference.outputs or reference.gradients)
        return result

    def _check_repeats(self, mixed: Rerun, can_wait: bool) -> None:
        """Check that the step repeats. For a broken capture this is put off, as the first try may show it for free."""
        reference = self._reruns.reference
        if can_wait and fault_of(mixed):
            self._check_later = partial(self._reruns.check_repeats, reference, replace(mixed))
            return
        with suppress(_OutOfRuns):  # Then none is left for a search either.
            self._reruns.check_repeats(reference, mixed)

    @staticmethod
    def _has_same_fault(reruns: Reruns, as_captured: Rerun) -> bool:
        """Whether the code goes wrong as it does in float32. A fault that is only in the gradients costs a run."""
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
        """Grow a repair and prune it, for as long as there are runs, and write the outcome into `result`."""
        try:
            if self._goal.margin > 1 and self._is_finite(result.before):
                result.before = result.before._replace(tight=self._attempt([]).errors.tight)
            if self._accepts(result.before, []):
                result.ending = "nothing helps" if self._suspects else "healthy"
                return
            result.ending = "nothing helps"
            result.minimal = False
            # Looking for overflows waits for the device at each call, so it is spared where there can be none.
            has_overflowed = any(_has_overflowed(batch.recording) for batch in self._given)
            overflows = self._attempt([], rescues=has_overflowed or not self._is_finite(result.before))
            are_overflows_enough = self._overflows_suffice(overflows)
            if not are_overflows_enough:
                self._grow(overflows)
            if self._smallest:
                result.presumed = self._prune(self._smallest.chosen, are_overflows_enough)
                result.minimal = not result.presumed
        except _OutOfRuns:
            result.ending = "out of runs"
        if self._smallest:
            result.ending = "repaired"
            result.after = self._smallest.errors
            result.sites = self._smallest.sites
            if not result.before.raised:
                result.followers = len(set(result.sites) - set(self._smallest.chosen))
        else:
            tried = (attempt.errors for attempt in self._attempts.values())
            result.best = min(tried, key=lambda errors: errors.excess(self._bounds), default=None)

    def _is_finite(self, errors: Errors) -> bool:
        return errors.excess(self._bounds) < math.inf

    def _overflows_suffice(self, overflows: _Attempt) -> bool:
        """Whether the sites that leave their range are a repair by themselves."""
        # If the overflows came again, and without them the results are float32's, the step repeats.
        shows_repeating = bool(overflows.chosen) and overflows.errors.meets(self._bounds)
        if self._check_later and not shows_repeating:
            self._check_later()
        self._check_later = None
        return self._suffices(overflows.chosen)

    def _grow(self, attempt: _Attempt) -> None:
        """Add sites to those of a failed attempt until they suffice, or none is left."""
        while True:
            if not self._has_all_suspects(attempt.chosen):
                attempt = self._attempt(list(dict.fromkeys(attempt.chosen + self._suspects)))
                if self._suffices(attempt.chosen):
                    return
                continue
            measured = self._measure(attempt.sites, attempt.errors.batch)
            self._loss_scales = self._loss_scales or measured.accuracy.loss_scales
            goal = self._goal_for(attempt.errors)
            ranked = [site for site in order.ranking(measured, goal, self._goal.margin) if site not in attempt.sites]
            if not ranked:
                return
            chosen = attempt.chosen
            for size in order.sizes(measured.accuracy, goal, len(ranked)):
                attempt = self._attempt(chosen + ranked[:size])
                if self._suffices(attempt.chosen):
                    return
                if not self._has_all_suspects(attempt.chosen):
                    break  # Judging that attempt has found lines, which are likelier than the rest of the ranking.

    def _has_all_suspects(self, chosen: list[CallSite]) -> bool:
        return set(self._suspects) <= set(chosen)

    def _prune(self, chosen: list[CallSite], are_overflows: bool) -> int:
        """Remove the sites that the repair does not need. Gives how many were presumed to be needed, with no run.

        Sites that `are_overflows` are likely all needed, so they go one at a time. Where one line overflows in many
        layers, only the first and the last are tried, unless the user has given `max_runs`.
        """
        presumed = order.between_their_like(chosen) if are_overflows and self._goal.max_runs is None else []
        if presumed:
            in_doubt = [site for site in chosen if site not in presumed]
            without_each = ([site for site in chosen if site != left_out] for left_out in in_doubt)
            smaller = next(filter(self._suffices, without_each), None)
            if smaller is None:
                return len(presumed)
            chosen = smaller
        prune(chosen, self._suffices, chunk=1 if are_overflows else max(1, len(chosen) // 2))
        return 0

    def _suffices(self, chosen: list[CallSite]) -> bool:
        """Whether these sites are a repair, and no larger than any so far. If so, it is kept as the smallest."""
        attempt = self._attempt(chosen)
        is_repair = self._accepts(attempt.errors, attempt.chosen)
        is_no_larger = self._smallest is None or len(attempt.sites) <= len(self._smallest.sites)
        if is_repair and is_no_larger:
            self._smallest = attempt
        return self._smallest is attempt

    def _accepts(self, errors: Errors, chosen: list[CallSite]) -> bool:
        """Whether a run meets the bounds. Until there is a repair, mild errors are weighed, which may widen them."""
        is_mild = not errors.meets(self._bounds) and errors.meets(self._bounds._replace(slack=math.inf))
        if is_mild and not self._smallest and self._has_all_suspects(chosen):
            self._weigh_mild_errors(errors, chosen)
        return errors.meets(self._bounds)

    def _weigh_mild_errors(self, errors: Errors, chosen: list[CallSite]) -> None:
        """Search for a few lines that remove a tolerable error. They become suspects, or else the bounds give way."""
        reruns = self._batches.reruns[errors.batch]
        culprit = reruns.culprit(Trial(deviations=list(filter(self._bounds.apply_to, errors.off))), chosen)
        sites = dict.fromkeys(CallSite.of(reruns.recording.by_id[node].call) for node in culprit.nodes)
        further = [site for site in sites if site not in chosen]
        needed_slack = errors.excess(self._bounds._replace(slack=1))
        if further:
            self._suspects += further
            left = self._attempt(chosen + further).errors.excess(self._bounds)
            if left <= max(1, MENDED_WITHIN_ALLOWANCE * errors.excess(self._bounds)):
                self._most_slack = min(self._most_slack, needed_slack / _ROOM_FOR_CHANCE)
                return
            if chosen:  # With none chosen they stay, so that code with a known culprit is not called healthy.
                del self._suspects[-len(further) :]
        slack = min(_ROOM_FOR_CHANCE * needed_slack, self._most_slack)
        self._bounds = self._bounds._replace(slack=max(needed_slack, slack))

    def _goal_for(self, errors: Errors) -> float:
        """The error that the outputs may keep: the user's tolerance, or the least allowance of those that are off."""
        allowances = [found.allowed for found in errors.off if found.kind == "output"]
        return self._bounds.tolerance or min(allowances, default=sys.float_info.max)

    def _measure(self, sites: list[CallSite], batch: int) -> order.Measurements:
        if not self._measured or self._measured[0] != (sites, batch):
            self._budget.spend("measuring each call", runs=2)
            reruns = self._batches.reruns[batch]
            found = Measurement(Reruns(reruns.program, reruns.recording, lambda _: None), sites, weighs_noise=False)
            self._measured = (sites, batch), order.Measurements(found.accuracy, found.dtype_from, found.deciders)
        return self._measured[1]

    def _attempt(self, chosen: list[CallSite], rescues: bool = False) -> _Attempt:
        """Run each batch with these sites in float32, unless that has been done.

        With `rescues`, the calls that leave their range are added to the chosen sites.
        """
        if not rescues and frozenset(chosen) in self._attempts:
            return self._attempts[frozenset(chosen)]
        sites = chosen
        while True:
            doing = "looking for overflows" if rescues else f"sites in float32: {len(sites)}"
            plan, errors = self._run_with(sites, doing, rescues)
            if plan.rescued:  # Those calls ran twice, so this run proves nothing.
                return self._attempt(chosen + plan.rescued)
            has_grown = len(plan.sites) != len(sites)
            # A checkpoint may have noticed that a call was made again, and earlier batches ran without the new sites.
            is_in_doubt = errors.raised or len(self._given) > 1
            if not (has_grown and is_in_doubt):
                break
            sites = list(plan.sites)
        attempt = _Attempt(chosen, list(plan.used | plan.sites), errors, plan.reached)
        self._attempts[frozenset(chosen)] = attempt
        return attempt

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
        """The settings that may do without any float32 site, each with its name."""
        settings = self._program.settings
        is_float16 = "float16" in half_dtypes(self._recording)
        is_forward_fine = before.rel_error <= self._goal_for(before) and not before.tight
        if is_forward_fine and not self._reruns.reference.ran_own_backward:
            if settings.backward_in_autocast:
                yield "backward_in_autocast=False", {"backward_in_autocast": False}
            if is_float16 and self._loss_scales and not before.raised:
                scale = _scale_within(self._loss_scales)
                if scale != settings.loss_scale:
                    yield f"loss_scale={power_of_two(scale)}", {"loss_scale": scale}
        if is_float16:
            yield "bfloat16", {"dtype": "bfloat16"}


def _judged_within_budget(reruns: Reruns, mixed: Rerun) -> Trial:
    try:
        return reruns.trial("running in mixed precision", run=mixed)
    except _OutOfRuns:
        return reruns.judge.glance(mixed)


def _scale_within(scales: ScaleRange) -> float:
    """Choose a loss scale from the range in which gradients neither underflow nor overflow."""
    low, high = map(math.log2, scales)
    middle = (low + high) // 2
    # A GradScaler starts at 2**16. Overflow is the graver fault, so four bits are left free for it.
    usual = min(16, high - 4)
    return 2.0 ** min(high, max(middle, usual))


def _has_overflowed(recording: Recording) -> bool:
    """Whether an op made inf or NaN. Minus infinity is a mask, unless float16 may have made it."""
    kinds = set(recording.evidence.specials.values())
    if "float16" not in half_dtypes(recording):
        kinds.discard("-inf")
    return bool(kinds)
