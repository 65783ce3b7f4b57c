"""One side of a comparison whose code can run again."""

from __future__ import annotations

import copy
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import torch

from ..analysis.accuracy import line_of, weight
from ..analysis.compare.saved import packed
from ..analysis.compare.side import Culprit, Runs
from ..diagnose.comparison import Comparison, on_host, with_fair_scale
from ..diagnose.fitting import Step
from ..diagnose.measure import Measurement
from ..diagnose.miscompilation import CompiledRuns
from ..errors import NoRoom
from ..model.accuracy import CallSite, SiteError
from ..model.miscompilation import Miscompilation
from ..model.recording import Recording
from ..model.sketches import Sketch, SketchedRun, Sketches
from ..recorder.eager.repetition import gives_captured_outputs, record_again
from ..rerun.rerun import Rerun
from ..rerun.widening import AllInFloat32, AllInFloat64, NoisyWeights, Unrounded
from ..runtime.internals import frames
from ..runtime.program.program import Program
from ..runtime.stats.distance import mutual_distance, plain, relative_error
from .sketcher import Known, Sketcher, add_results, digest, mark_overflows
from .unrounded import Sources, unrounded

_MOST_IN_FLOAT64 = 2**29  # Elements of weights, which take 4 GiB.

_LEAST_GAP = 1e-60  # Squared. Masks of two sizes are no error, but they are not identical.


class LiveRuns(Runs):
    """Of each run it keeps the sketches. Of the run as given it also keeps outputs and gradients, on the host."""

    is_live = True

    def __init__(
        self, program: Program, recording: Recording, report: Callable[[str], None], known: Known, sources: Sources
    ) -> None:
        super().__init__(recording)
        self.sources = copy.deepcopy(recording.sources)
        # Dropout stays on, since it may be the very difference.
        self._runs = Comparison(replace(with_fair_scale(program, recording), region=program.region), recording, report)
        self._known, self._unrounded = known, sources
        self.given, self.results = self._sketched("running as captured", None)
        if not gives_captured_outputs(program, self.results.outputs):
            report("checking that the step repeats")
            record_again(program, recording)
        self._eager = self.results = on_host(self.results)
        self.float32 = self._sketched("running in float32", Unrounded(sources))[0]
        self.compiled = self._sketched_compiled() if recording.uses_compile and not self.given.failure else None
        for run in filter(None, (self.given, self.compiled)):
            mark_overflows(run, self.float32)

    def float64(self) -> SketchedRun | None:
        return self._float64

    def distance(self, other: Runs, mine: Sketch, theirs: Sketch) -> tuple[float, float] | None:
        if not isinstance(other, LiveRuns) or math.prod(mine.shape) != math.prod(theirs.shape):
            return None
        x, y = self.result(mine), other.result(theirs)
        if x is None or y is None:
            return None
        if not (x.is_floating_point() or x.is_complex()):
            x, y = x.double(), y.double()
        x, y = plain(x).reshape(-1), plain(y).reshape(-1)
        found = mutual_distance(x, y)
        if not found.difference and ((x != y) & ~x.isnan()).any():
            return _LEAST_GAP, found.reference or 1.0
        return found.difference, found.reference

    def result(self, sketch: Sketch) -> torch.Tensor | None:
        """An output, or the gradient of a weight or an input."""
        if sketch.role == "output":
            return self.results.outputs.get(sketch.name)
        return self.results.gradients.get(sketch.name) if sketch.is_leaf else None

    def sensitivity(self, dtype: str) -> float | None:
        runs = self._runs
        exact, noisy = (
            runs.run("running with disturbed weights", runs.plan(default=default), backward=False)
            for default in (AllInFloat32(), NoisyWeights(getattr(torch, dtype)))
        )
        return None if exact.exception or noisy.exception else relative_error(noisy.outputs, exact.outputs)

    def culprit(self) -> Culprit | None:
        """The line with the largest share of the error, in all the modules that run it."""
        runs = self._runs
        measurement = Measurement(runs)
        measurement.confirm_doubtful_shares()
        lines: dict[object, list[SiteError]] = defaultdict(list)
        for found in measurement.accuracy.sites:
            if found.local_error and weight(found):
                lines[found.site[1:]].append(found)
        error = measurement.accuracy.rel_error
        if not lines or not error:
            return None
        sites = max(lines.values(), key=lambda sites: sum(map(weight, sites)))
        # One line of a container such as Sequential runs many layers, of which most are harmless.
        sites = [found for found in sites if weight(found) >= max(map(weight, sites)) / 100]
        plan = runs.plan(measurement.dtype_from.get(found.site, found.site) for found in sites)
        plan.concedes = True
        trial = runs.run("trying one line in float32", plan, backward=False)
        left = None if trial.exception else relative_error(trial.outputs, measurement.reference.outputs) / error
        first = next(found for found in sites if weight(found) >= max(map(weight, sites)) / 10)
        return Culprit(first.site, sum(map(weight, sites)), left)

    def miscompilation(self, is_suspected: bool) -> Miscompilation | None:
        fault, unseen = self._compiled_runs.fault(self._eager, is_suspected)
        self.notes += filter(None, [unseen])
        if fault:
            if fault.random:
                fault.site = next((value.site for value in self.given.values if value.random), None)
            self._add_sources([fault.site, *(site for site, _ in fault.steps)])
        return fault

    def add_digests(self) -> None:
        """Of the results, so that two files can be seen to be identical."""
        for value in (self.compiled or self.given).values:
            if (result := self.result(value)) is not None:
                value.digest = digest(result)

    def _sketched_compiled(self) -> SketchedRun:
        self._compiled_runs = CompiledRuns(self._runs)
        result = self._compiled_runs.compiled
        if result.ran_own_backward:
            self._unscale(result)
        self.results = self._compiled_runs.compiled = on_host(result)
        run = SketchedRun([copy.copy(value) for value in self.given.values if value.is_leaf])
        for value in run.values:
            value.gradient = None
        add_results(run, result)
        if self.recording.settings.imitated:
            self.notes.append(
                "The code was compiled for this CPU, so the kernels are not those of the imitated device."
            )
        return run

    @cached_property
    def _float64(self) -> SketchedRun | None:
        size = sum(math.prod(value.shape) for value in self.given.values if value.is_leaf)
        if size > _MOST_IN_FLOAT64:
            return None
        try:
            return self._sketched("running in float64", AllInFloat64(self._unrounded))[0]
        except NoRoom:
            return None

    def _sketched(self, doing: str, default: AllInFloat32 | None) -> tuple[SketchedRun, Rerun]:
        runs = self._runs
        sketcher = Sketcher(runs.program, runs.locator, self._known, self._unrounded if default else {})
        result = runs.run(doing, runs.plan(default=default), watcher=sketcher)
        scale = self._unscale(result) if result.ran_own_backward else runs.program.settings.loss_scale
        run = sketcher.finish(result, scale)
        sites: list[CallSite | None] = [site for value in run.values for site in (value.site, value.backward)]
        self._add_sources([*sites, run.redrawn])
        return run, result

    def _unscale(self, result: Rerun) -> float:
        """The code's own GradScaler has scaled the gradients that its backward left."""
        scale = next((step.scale for step in self.recording.scaler_steps), 1.0)
        if scale != 1:
            result.gradients = {name: gradient / scale for name, gradient in result.gradients.items()}
        return scale

    def _add_sources(self, sites: list[CallSite | None]) -> None:
        frames.add_sources({line_of(site) for site in sites if site}, self.sources)


def both_sides(sides: list[Step], report: Callable[[str], None]) -> list[LiveRuns]:
    known = Known()

    def side(letter: str, mine: Step, other: Step) -> LiveRuns:
        sources = unrounded(mine.program, other.program)
        return LiveRuns(mine.program, mine.recording, lambda doing: report(f"{letter}, {doing}"), known, sources)

    return [side("a", sides[0], sides[1]), side("b", sides[1], sides[0])]


def sketched(program: Program, recording: Recording, report: Callable[[str], None]) -> Sketches:
    """For a file. The recording gains the source lines that only the sketches name."""
    runs = LiveRuns(program, recording, report, Known(), {})
    runs.add_digests()
    sketches = packed(runs)
    recording.sources = runs.sources
    return sketches
