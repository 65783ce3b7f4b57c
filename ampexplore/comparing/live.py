"""One side of a comparison whose code can run again."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import torch

from ..analysis.accuracy import line_of
from ..analysis.compare.saved import packed
from ..diagnose.fitting import CapturedBatch
from ..diagnose.miscompilation import CompiledRuns
from ..diagnose.reruns import Reruns, as_comparable, on_host
from ..errors import NoRoom
from ..model.accuracy import CallSite
from ..model.comparison import Blame
from ..model.deviation import Deviation, ResultKind
from ..model.finding import Trial
from ..model.miscompilation import Miscompilation
from ..model.recording import Recording
from ..model.sketches import SketchedRun, Sketches
from ..recorder.eager.repetition import gives_captured_outputs, record_again
from ..rerun.rerun import Rerun
from ..rerun.watcher import Watcher
from ..rerun.widening import AllInFloat32, AllInFloat64, Unrounded
from ..runtime.internals import frames
from ..runtime.internals.dispatcher import unobserved
from ..runtime.program.outputs import objects_left_out
from ..runtime.program.program import Program
from .ending import add_results, mark_overflows
from .runs import Witness
from .sketcher import Known, Sketcher
from .state import State
from .unrounded import Sources, unrounded
from .whole import Whole

_MOST_IN_FLOAT64 = 2**29  # Elements of weights, which take 4 GiB.


class LiveRuns(Witness):
    """Of each run it keeps the sketches and the outputs. Of the run as given it keeps all results, on the host."""

    is_live = True

    def __init__(
        self, program: Program, recording: Recording, report: Callable[[str], None], known: Known, sources: Sources
    ) -> None:
        self.sources, self.notes = copy.deepcopy(recording.sources), []
        # Dropout stays on, since it may be the very difference.
        self._runs = Reruns(replace(as_comparable(program, recording), region=program.region), recording, report)
        self._known, self._unrounded = known, sources
        given, self._eager, state = self._sketched("running as captured", None)
        if not gives_captured_outputs(program, self._eager.outputs):
            report("checking that the step repeats")
            record_again(program, recording)
        float32 = self._sketched("running in float32", Unrounded(sources))[0]
        compiled = self._sketched_compiled(given, state) if recording.uses_compile and not given.failure else None
        for run in filter(None, (given, compiled)):
            mark_overflows(run, float32)
        super().__init__(recording, given, float32, compiled)

    def float64(self) -> SketchedRun | None:
        return self._float64

    def deviation(self, kind: ResultKind, name: str) -> Deviation | None:
        return self._deviations.get((kind, name))

    def blame(self, result: Deviation) -> Blame | None:
        culprit = self._runs.culprit(Trial(deviations=[result]))
        if culprit.is_spread or not culprit.nodes:
            return None
        call = self.recording.by_id[culprit.nodes[0]].call
        after = culprit.after.deviation_like(result) if culprit.after else None
        self._add_sources([CallSite.of(call)])
        return Blame(CallSite.of(call), call.phase, culprit.share, after.error / result.error if after else None)

    @cached_property
    def _deviations(self) -> dict[tuple[ResultKind, str], Deviation]:
        if self._runs.reference.exception:
            return {}
        return {found.key: found for found in self._runs.trial("running as captured").deviations}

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
            if value.whole and (value.role != "change" or value.rows.any()):
                value.digest = value.whole.digest()

    def _sketched_compiled(self, given: SketchedRun, eager_state: State) -> SketchedRun:
        watcher = _StateAtEnd(self._runs, eager_state)
        self._compiled_runs = CompiledRuns(self._runs, watcher=watcher)
        result = self._compiled_runs.compiled
        if result.ran_own_backward:
            self._unscale(result)
        result = self._compiled_runs.compiled = on_host(result)
        run = SketchedRun([copy.copy(value) for value in given.values if value.is_leaf])
        for value in run.values:
            value.gradient = value.whole = None
        add_results(run, result, self._runs.masks, {})
        _keep_gradients(run, result)
        changes = {value.name: value for value in given.values if value.role == "change"}
        with unobserved():
            changes |= {value.name: value for value in watcher.state.sketches(keeps_whole=True)}
        run.values += changes.values()
        if self._runs.recording.settings.imitated:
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

    def _sketched(self, doing: str, default: AllInFloat32 | None) -> tuple[SketchedRun, Rerun, State]:
        runs = self._runs
        plan = runs.plan(default=default)
        sketcher = Sketcher(runs, plan, self._known, self._unrounded if default else {})
        result = runs.run(doing, plan, watcher=sketcher)
        sketcher.run.left_out = [f"{name} ({kind})" for name, kind in objects_left_out(result.returned)]
        scale = self._unscale(result) if result.ran_own_backward else runs.program.settings.loss_scale
        if default:
            result.outputs = on_host(Rerun(result.outputs)).outputs
        else:
            result = on_host(result)
        run = sketcher.finish(result, scale)
        if not default:
            _keep_gradients(run, result)
        sites: list[CallSite | None] = [site for value in run.values for site in (value.site, value.backward)]
        self._add_sources([*sites, run.redrawn])
        return run, result, sketcher.state

    def _unscale(self, result: Rerun) -> float:
        """The code's own GradScaler has scaled the gradients that its backward left."""
        scale = next((step.scale for step in self._runs.recording.scaler_steps), 1.0)
        if scale != 1:
            result.gradients = {name: gradient / scale for name, gradient in result.gradients.items()}
        return scale

    def _add_sources(self, sites: list[CallSite | None]) -> None:
        frames.add_sources({line_of(site) for site in sites if site}, self.sources)


class _StateAtEnd(Watcher):
    """For compiled code, whose calls cannot be followed. It is taken to write the tensors that the eager code does."""

    def __init__(self, runs: Reruns, eager: State) -> None:
        super().__init__(runs.locator)
        self.state, self._eager = State(runs.program.names, {}), eager

    def note_outputs(self, outputs: dict[str, torch.Tensor]) -> None:
        with unobserved():
            self.state.end_like(self._eager)


def _keep_gradients(run: SketchedRun, result: Rerun) -> None:
    for value in run.values:
        if value.is_leaf and value.name in result.gradients:
            value.whole = Whole(result.gradients[value.name])


def both_sides(sides: list[CapturedBatch], report: Callable[[str], None]) -> list[LiveRuns]:
    known = Known()

    def side(letter: str, mine: CapturedBatch, other: CapturedBatch) -> LiveRuns:
        sources = unrounded(mine.program, other.program)
        return LiveRuns(mine.program, mine.recording, lambda doing: report(f"{letter}, {doing}"), known, sources)

    return [side("a", sides[0], sides[1]), side("b", sides[1], sides[0])]


def sketched(program: Program, recording: Recording, report: Callable[[str], None]) -> Sketches:
    """For a file. The recording gains the source lines that only the sketches name."""
    runs = LiveRuns(program, recording, report, Known(), {})
    runs.add_digests()
    sketches = packed(runs, None if runs.float32.failure else runs.float64())
    recording.sources = runs.sources
    return sketches
