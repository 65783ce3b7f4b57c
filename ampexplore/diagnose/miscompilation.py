"""Runs the user's real compiled code beside the eager code, and bisects the graph where the two part."""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ..analysis.checks.compiler import draws_numbers
from ..analysis.compare import limits
from ..model.dtypes import HALVES
from ..model.graph import Phase
from ..model.miscompilation import Miscompilation
from ..recorder.compiled.real_backend import RealBackend
from ..rerun.rerun import Rerun
from ..rerun.widening import AllInFloat32, AllInFloat64
from ..runtime.program.program import Program
from ..runtime.stats.distance import Distance, distance, mismatches, total_norm
from .comparison import Comparison

_MOST_REFUSED = 3  # Cuts that the backend fails on.
_RUINED_GRADIENT, _LEAST_GRADIENT = 0.3, 0.01
_ALL_GRADIENTS = "the gradients"
_UNSEEN = (
    "A fault of the compiler that is as small as rounding could not be seen, because the code does not run in "
    "float32 when autocast is off."
)


class Gap(NamedTuple):
    """Between compiled and eager, in one result: these tensors, with a `floor` under their squared size."""

    name: str
    phase: Phase
    tensors: tuple[str, ...]
    floor: float = 0.0
    size: float = 0.0
    explained: float = 0.0


class CompiledRuns:
    """`compiled` is the run with all of the code compiled, as the user has it."""

    def __init__(self, runs: Comparison, program: Program | None = None, **inductor_settings: Any) -> None:
        self._runs, self._program, self._settings = runs, program or runs.program, inductor_settings
        self.compilations = 0
        self.compiled, self._whole = self._run("running the compiled code", None)

    def fault(self, eager: Rerun, is_suspected: bool = True) -> tuple[Miscompilation | None, str]:
        """And a sentence on what could not be seen. Half precision may hide a fault, so float32 is tried too."""
        runs, dtype = self._runs, limits.format_of(self._runs.recording)
        if is_suspected and self._worst_gap(eager, eager, dtype):
            wider = AllInFloat32() if dtype in HALVES else AllInFloat64({})
            reference = runs.run("running in a wider format", runs.plan(default=wider))
            if fault := self._miscompilation(eager, eager if reference.exception else reference, dtype):
                return fault, ""
        if dtype not in HALVES:
            return None, ""
        program = self._program.variant(autocast=False)
        if self._program.settings.autocast:
            eager = runs.run("running with autocast off", program=program)
        if not self._program.settings.autocast or eager.leak or eager.exception:
            return None, _UNSEEN
        settings = {"fallback_random": True} if draws_numbers(runs.recording) else {}
        wide = CompiledRuns(runs, program, **settings)
        if wide.compiled.exception:
            return None, _UNSEEN
        if not wide._worst_gap(eager, eager, "float32"):
            return None, ""
        reference = runs.run("running in float64", runs.plan(default=AllInFloat64({})), program)
        fault = wide._miscompilation(eager, eager if reference.exception else reference, "float32")
        return fault and replace(fault, without_autocast=True), ""

    def _worst_gap(self, eager: Rerun, reference: Rerun, dtype: str) -> Gap | None:
        """The largest that rounding in `dtype` does not explain, in the outputs or else in the gradients."""
        found = []
        for result in _results(eager):
            size = _apart(result, self.compiled, eager, eager)
            errors = [_apart(result, run, reference, eager) for run in (eager, self.compiled)]
            explained = limits.explained([dtype, dtype], errors, result.phase)
            if errors[1] < errors[0]:  # Fused kernels skip many roundings, and that is no fault.
                bounds = limits.thresholds(dtype)
                explained = max(explained, bounds.harmless, min(sum(errors), 2 * bounds.ruinous))
            if result.phase == "backward" and result.name != _ALL_GRADIENTS:
                explained = max(explained, _RUINED_GRADIENT)
            elif result.phase == "forward":
                explained = _for_output(explained, eager.outputs[result.name])
            if size > explained:
                found.append(result._replace(size=size, explained=explained))
        return max(found, key=lambda gap: (gap.phase == "forward", gap.size), default=None)

    def _miscompilation(self, eager: Rerun, reference: Rerun, dtype: str) -> Miscompilation | None:
        if self.compiled.exception or (gap := self._worst_gap(eager, reference, dtype)) is None:
            return None
        if not self._settings and draws_numbers(self._runs.recording):
            again = CompiledRuns(self._runs, self._program, fallback_random=True)
            return again._miscompilation(eager, reference, dtype) or Miscompilation(
                None, gap.phase, gap.name, gap.size, gap.explained, random=True
            )
        fault = self._bisect(gap, eager)
        if dtype in HALVES and self._whole.uses_inductor:
            exact = CompiledRuns(self._runs, self._program, **self._settings, emulate_precision_casts=True)
            fault.skips_casts = not (exact.compiled.exception or exact._worst_gap(eager, reference, dtype))
        return fault

    def _bisect(self, gap: Gap, eager: Rerun) -> Miscompilation:
        """The backend gets the first n calls, for the least n that shows the gap. Cleared graphs run eagerly."""
        calls, starts = self._whole.calls, self._whole.starts
        sizes, refused = {len(calls): gap.size}, 0
        cuts, sound = list(range(len(calls) + 1)), 0
        while len(cuts) > 1 and refused <= _MOST_REFUSED:
            middle = (len(cuts) - 1) // 2
            part = range(starts[bisect.bisect_right(starts, sound) - 1], cuts[middle])
            run = self._run(f"compiling {len(part)} of {len(calls)} calls", part)[0]
            if run.exception:
                del cuts[middle]
                refused += 1
                continue
            sizes[part.stop] = _apart(gap, run, eager, eager)
            if sizes[part.stop] > gap.explained:
                cuts = cuts[: middle + 1]
            else:
                sound, cuts = part.stop, cuts[middle + 1 :]
        end = cuts[-1]
        steps = [(calls[count - 1], size) for count, size in sorted(sizes.items()) if count]
        site, suspects = calls[end - 1] if end else None, end - sound
        return Miscompilation(site, gap.phase, gap.name, gap.size, gap.explained, steps, self.compilations, suspects)

    def _run(self, doing: str, part: range | None) -> tuple[Rerun, RealBackend]:
        backend = RealBackend(self._program, part, lambda: self._runs.locator.locate("").site)
        with backend.installed(**self._settings) as program:
            run = self._runs.run(doing, program=program)
        self.compilations += backend.compilations
        return run, backend


def _results(eager: Rerun) -> Iterator[Gap]:
    yield from (Gap(name, "forward", (name,)) for name in eager.outputs)
    if gradients := eager.gradients:
        yield Gap(_ALL_GRADIENTS, "backward", tuple(gradients))
        typical = sorted(total_norm({"": t}) ** 2 / max(t.numel(), 1) for t in gradients.values())[len(gradients) // 2]
        for name, tensor in gradients.items():
            yield Gap(f"the gradient of {name}", "backward", (name,), _LEAST_GRADIENT**2 * typical * tensor.numel())


def _for_output(explained: float, output: torch.Tensor) -> float:
    if not (output.is_floating_point() or output.is_complex()):
        return max(explained, 0.1 + 2 / max(output.numel(), 1))  # In healthy code close choices flip.
    return explained * (limits.TIMES_ORDINARY if output.numel() < limits.FEW_ELEMENTS else 1)


def _apart(result: Gap, run: Rerun, other: Rerun, eager: Rerun) -> float:
    """Relative to the eager result, since the reference may be all zeros where rounding is the very point."""
    total, size = Distance(), 0.0
    for name in result.tensors:
        own = _of(eager, result.phase)[name]
        x, y = (_of(one, result.phase).get(name) for one in (run, other))
        x, y = (torch.zeros_like(own) if tensor is None else tensor.to(own.device) for tensor in (x, y))
        if not (own.is_floating_point() or own.is_complex()):
            return mismatches(x, y) / max(own.numel(), 1)
        total += distance(x, y)
        size += distance(own, own).reference
    size = max(size, result.floor)
    return math.sqrt(total.difference / size) if size else total.relative


def _of(run: Rerun, phase: Phase) -> Mapping[str, torch.Tensor]:
    return run.outputs if phase == "forward" else run.gradients
