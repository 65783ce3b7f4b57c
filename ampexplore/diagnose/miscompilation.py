"""Runs the user's real compiled code beside the eager code, and bisects the graph where the two part."""

from __future__ import annotations

import bisect
import math
from dataclasses import replace
from typing import Any

from ..analysis import verdict
from ..analysis.checks.compiler import draws_numbers
from ..analysis.coarseness import compared_as
from ..analysis.compare import limits
from ..analysis.decisions import can_flip, decisions_in
from ..analysis.search import find_boundary
from ..model import thresholds
from ..model.deviation import Deviation, ResultKind
from ..model.dtypes import HALVES
from ..model.graph import Phase
from ..model.miscompilation import Miscompilation
from ..recorder.compiled.real_backend import RealBackend
from ..rerun.rerun import Rerun
from ..rerun.watcher import Watcher
from ..rerun.widening import AllInFloat32, AllInFloat64
from ..runtime.program.program import Program
from ..runtime.stats.distance import mismatches
from .reruns import Reruns
from .results import Key, Measured, measure_results

_MOST_REFUSED = 3  # Cuts that the backend fails on.
_KINDS = ("output", "row", "gradients", "gradient", "change")  # Each is spoilt by those before it, or says less.
_UNSEEN = (
    "A fault of the compiler that is as small as rounding could not be seen, because the code does not run in "
    "float32 when autocast is off."
)


class CompiledRuns:
    """Runs the code with the user's backend, and judges it against the eager code.

    `compiled` is the run with all of the code compiled, as the user has it. A `watcher` sees its end.
    """

    def __init__(
        self, reruns: Reruns, program: Program | None = None, watcher: Watcher | None = None, **inductor_settings: Any
    ) -> None:
        self._reruns, self._program, self._settings = reruns, program or reruns.program, inductor_settings
        deciding = decisions_in(reruns.recording)
        self._decides = bool(deciding)
        self._can_flip = any(map(can_flip, deciding))  # The others are sums in backward, which change no output.
        self._rounded: set[str] = set()  # The integer outputs that the eager code's own rounding changes a lot.
        self.compilations = 0
        self.compiled, self._whole = self._run("running the compiled code", None, watcher)

    def fault(self, eager: Rerun, is_suspected: bool = True) -> tuple[Miscompilation | None, str]:
        """Look for a fault of the compiler. Gives it, and a sentence on what could not be seen.

        Half precision may hide a fault, so float32 is tried too.
        """
        reruns, dtype = self._reruns, compared_as(self._reruns.recording)
        if is_suspected and self._is_far(eager, dtype):
            wider = AllInFloat32() if dtype in HALVES else AllInFloat64({})
            reference = reruns.run("running in a wider format", reruns.plan(default=wider))
            if fault := self._miscompilation(eager, reference, dtype):
                return fault, ""
        if dtype not in HALVES:
            return None, ""
        program = self._program.variant(autocast=False)
        if self._program.settings.autocast:
            eager = reruns.run("running with autocast off", program=program)
        if not self._program.settings.autocast or eager.leak or eager.exception:
            return None, _UNSEEN
        settings: dict[str, Any] = {"fallback_random": True} if draws_numbers(reruns.recording) else {}
        wide = CompiledRuns(reruns, program, **settings)
        if wide.compiled.exception:
            return None, _UNSEEN
        if not wide._is_far(eager, "float32"):
            return None, ""
        reference = reruns.run("running in float64", reruns.plan(default=AllInFloat64({})), program)
        fault = wide._miscompilation(eager, reference, "float32")
        return fault and replace(fault, without_autocast=True), ""

    def _is_far(self, eager: Rerun, dtype: str) -> bool:
        """Whether any result is so far from the eager one that a run in a wider format must tell why."""
        return any(found.is_off for found in self._deviations(eager, eager, dtype))

    def _worst_gap(self, eager: Rerun, reference: Rerun, dtype: str) -> Deviation | None:
        """The largest gap that rounding in `dtype` does not explain, in the first kind of result that has one."""
        shares = dict.fromkeys(eager.outputs, 1.0) if reference.exception else _changed_shares(eager, reference)
        self._rounded = {name for name, share in shares.items() if share > thresholds.FLIPPED_SHARE}
        if reference.exception:  # Then nothing tells which single gradients are noise.
            off = [found for found in self._deviations(eager, eager, dtype) if found.kind in ("output", "gradients")]
        else:
            off = self._deviations(eager, reference, dtype)
        off = [found for found in off if found.is_off]
        return min(off, key=lambda found: (_KINDS.index(found.kind), -found.error), default=None)

    def _deviations(self, eager: Rerun, reference: Rerun, dtype: str) -> list[Deviation]:
        """Judge how far each result of the compiled run is from the eager one, by their errors against `reference`."""
        gaps = self._errors(self.compiled, eager)
        if reference is eager:  # The eager run then has no error, and the compiled run has the whole gap.
            own = [{}, gaps]
        else:
            own = [self._errors(eager, reference), self._errors(self.compiled, reference)]
        found = []
        for key, gap in gaps.items():
            errors = [measured[key].error if key in measured else 0.0 for measured in own]
            allowed = max(_explained(key[0], gap, errors, dtype), self._allowed_for_luck(key, gap, eager, dtype))
            found.append(Deviation(*key, gap.error, allowed, verdict.tolerance(key[0], dtype), gap.mismatch))
        return found

    def _errors(self, run: Rerun, reference: Rerun) -> dict[Key, Measured]:
        """Measure each result. Integers that rounding leaves alone count by the share of them that changes."""
        found = measure_results(run, reference, self._reruns.masks)
        for name, share in _changed_shares(run, reference).items():
            if name not in self._rounded and not found["output", name].mismatch:
                found["output", name] = found["output", name]._replace(error=share)
        return found

    def _allowed_for_luck(self, key: Key, gap: Measured, eager: Rerun, dtype: str) -> float:
        """What close decisions may do. They are not measured, since compiled code cannot be made to decide alike."""
        kind, name = key
        tolerance = verdict.tolerance(kind, dtype)
        if gap.mismatch:
            return 0.0
        if kind == "output":
            is_choice = not (eager.outputs[name].is_floating_point() or eager.outputs[name].is_complex())
            return thresholds.FLIPPED_SHARE + 2 / max(gap.elements, 1) if is_choice else 0.0
        if kind == "row":
            return math.inf if self._can_flip else 0.0
        if kind == "gradients":  # One activation on the other side of a kink moves them a lot.
            return tolerance / thresholds.TIMES_SPREAD if self._decides else 0.0
        if kind == "change" and eager.changes[name].weight in eager.gradients:  # Adam magnifies a gradient's noise.
            return thresholds.LOST_CHANGE
        return max(tolerance, thresholds.STORED_ROUNDOFFS * gap.stored_rounding)

    def _miscompilation(self, eager: Rerun, reference: Rerun, dtype: str) -> Miscompilation | None:
        if self.compiled.exception or (gap := self._worst_gap(eager, reference, dtype)) is None:
            return None
        if not self._settings and draws_numbers(self._reruns.recording):
            again = CompiledRuns(self._reruns, self._program, fallback_random=True)
            return again._miscompilation(eager, reference, dtype) or replace(_found(gap), random=True)
        fault = self._bisect(gap, eager)
        if dtype in HALVES and self._whole.uses_inductor:
            exact = CompiledRuns(self._reruns, self._program, **self._settings, emulate_precision_casts=True)
            fault.skips_casts = not (exact.compiled.exception or exact._worst_gap(eager, reference, dtype))
        return fault

    def _bisect(self, gap: Deviation, eager: Rerun) -> Miscompilation:
        """Find the call at which the gap appears: the backend gets the first n calls, for the least n that shows it."""
        calls, starts = self._whole.calls, self._whole.starts
        sizes = {len(calls): gap.error}  # The size of the gap, by how many calls were compiled.
        cleared = 0
        refused = 0

        def shows_gap(count: int) -> bool | None:
            nonlocal cleared, refused
            # Graphs that have been cleared whole run eagerly.
            part = range(starts[bisect.bisect_right(starts, cleared) - 1], count)
            run, _ = self._run(f"compiling {len(part)} of {len(calls)} calls", part)
            if run.exception:
                refused += 1
                return None
            sizes[count] = self._errors(run, eager).get(gap.key, Measured(math.inf, 0)).error
            if sizes[count] > gap.allowed:
                return True
            cleared = count
            return False

        end = find_boundary(-1, len(calls), shows_gap, may_go_on=lambda: refused <= _MOST_REFUSED).past
        steps = [(calls[count - 1], size) for count, size in sorted(sizes.items()) if count]
        site = calls[end - 1] if end else None
        return replace(_found(gap), site=site, steps=steps, compilations=self.compilations, suspects=end - cleared)

    def _run(self, doing: str, part: range | None, watcher: Watcher | None = None) -> tuple[Rerun, RealBackend]:
        backend = RealBackend(self._program, part, lambda: self._reruns.locator.locate("").site)
        with backend.installed(**self._settings) as program:
            run = self._reruns.run(doing, program=program, watcher=watcher)
        self.compilations += backend.compilations
        return run, backend


def _changed_shares(run: Rerun, reference: Rerun) -> dict[str, float]:
    """For each integer output, the share of its elements that differ."""
    return {
        name: mismatches(run.outputs[name], wanted) / max(wanted.numel(), 1)
        for name, wanted in reference.outputs.items()
        if name in run.outputs and not (wanted.is_floating_point() or wanted.is_complex())
    }


def _explained(kind: ResultKind, gap: Measured, errors: list[float], dtype: str) -> float:
    """How large a gap rounding explains. `errors` are those of the eager and of the compiled run."""
    allowed = limits.explained(kind, [dtype, dtype], errors, gap.elements)
    if gap.mismatch:
        return min(allowed, thresholds.MOST_EXPLAINED_GAP)
    if errors[1] < errors[0]:  # Fused kernels skip many roundings, and that is no fault.
        return max(allowed, min(sum(errors), thresholds.TIMES_OWN_ERROR * verdict.tolerance(kind, dtype)))
    return allowed


def _found(gap: Deviation) -> Miscompilation:
    phase: Phase = "backward" if gap.kind in ("gradient", "gradients") else "forward"
    return Miscompilation(None, phase, gap.name if gap.kind == "output" else verdict.named(gap), gap.error, gap.allowed)
