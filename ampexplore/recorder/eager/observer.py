"""Captures the eager stage."""

from __future__ import annotations

import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ...model.dtypes import HALVES
from ...model.graph import Failure, Scope, Stage
from ...model.recording import Recording
from ...runtime.internals import dynamo_tables, frames, hook_points
from ...runtime.internals.control_flow import compiling_for_torch
from ...runtime.internals.dispatcher import unobserved
from ...runtime.internals.modes import absent, present
from ...runtime.program.interrupts import CleanUp
from ...runtime.program.program import Program
from ...runtime.program.run import Outcome, Run
from . import provisional
from .arguments import keep_beside
from .calls import is_optimizer_code
from .collectors.autocast import AutocastCollector
from .collectors.base import Collector
from .collectors.choices import ChoiceCollector
from .collectors.cuda_kernels import CudaKernelsCollector
from .collectors.distributed import DistributedCollector
from .collectors.events import EventCollector
from .collectors.float8 import Float8Collector
from .collectors.flops import FlopCollector
from .collectors.limits import LimitsCollector
from .collectors.numbers import NumberCollector
from .collectors.roundings import RoundingCollector
from .collectors.saved import SavedCollector
from .collectors.scaler import ScalerCollector
from .collectors.steps import StepCollector
from .collectors.updates import UpdateCollector
from .function_mode import CallMode
from .module_hooks import hook_compiled, hook_modules, hook_threads
from .naming import name_everything
from .optimizer_hooks import hook_optimizers, hook_scalers
from .paths import path_notes
from .recorder import Recorder

COLLECTORS = (
    AutocastCollector,
    ChoiceCollector,
    CudaKernelsCollector,
    DistributedCollector,
    EventCollector,
    Float8Collector,
    FlopCollector,
    LimitsCollector,
    NumberCollector,
    RoundingCollector,
    SavedCollector,
    ScalerCollector,
    StepCollector,
    UpdateCollector,
)


def trace_eager(program: Program, recording: Recording, *further: Callable[..., Collector]) -> tuple[Stage, Outcome]:
    with program.isolated() as isolation:
        run = Run(program, *isolation)
        observer = EagerObserver(run, recording, *further)
        with CleanUp() as stack:
            observer.hook(stack)
            outcome = run.step(program.fn, program.settings.mode, observer)
        if outcome.exception and (refusal := frames.lacking_in_torch("capture()", outcome.exception)):
            raise refusal from outcome.exception
        return observer.stage(outcome), outcome


class EagerObserver:
    """Joins the two modes, the hooks and the collectors, and makes a stage of what they saw."""

    def __init__(self, run: Run, recording: Recording, *further: Callable[..., Collector]) -> None:
        self._run, self._recording = run, recording
        self._mode = CallMode()
        self._recorder = self._mode.recorder = Recorder(run, partial(present, self._mode))
        self._collectors = self._recorder.collectors = [
            kind(run, self._recorder, recording) for kind in (*COLLECTORS, *further)
        ]
        self._modules: dict[Scope, torch.nn.Module] = {}

    def keep_kernels(self) -> None:
        """Under imitated rules, compute as the steps that are not recorded do."""
        self._recorder.imitates_kernels = False

    def is_active_here(self) -> bool:
        return self._recorder.is_active_here()

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._recorder.sequence.skip()
        with self._mode, self._recorder:
            yield

    @contextmanager
    def in_backward(self, steps: list[Any], seeds: Any, keeps_graph: bool) -> Iterator[None]:
        with self._recorder.calls.in_backward(steps, keeps_graph) as known:
            with unobserved():
                self._recorder.note_seeds(seeds)
                for collector in self._collectors:
                    collector.on_backward(known)
            with present(self._mode):
                yield

    def hook(self, stack: ExitStack) -> None:
        """Hooks are process-wide, so each asks whether the recorder is active on its thread."""
        dynamo_tables.fill_before_patching()
        hook_points.replace(stack, "torch.overrides.has_torch_function", self._mode.has_other_overrides)
        compiling_for_torch(stack, partial(absent, self._mode))
        hook_modules(stack, self._recorder, self._modules)
        hook_threads(stack, self._recorder, self._run.program.settings.recorded)
        hook_compiled(stack, self._recorder, self._recording)
        hook_optimizers(stack, self._recorder)
        hook_scalers(stack, self._recorder)
        with self._recorder.optional("Showing custom Functions as groups"):
            from .functions import hook_functions

            hook_functions(stack, self._recorder)
        for collector in self._collectors:
            collector.hook(stack)

    def stage(self, outcome: Outcome) -> Stage:
        recorder = self._recorder
        failure = None if outcome.exception is None else self._failure(outcome.exception, outcome)
        unchanged = recorder.finish(outcome.output)
        stage = Stage("eager", recorder.log.nodes(), notes=list(outcome.notes))
        if recorder.values.ranges.lost and failure is None:
            failure = Failure("AcceleratorError", "the device stopped answering before its last kernels had ended")
        if failure:
            stage.status, stage.failure = "failed", failure
        elif not stage.nodes:
            stage.status, stage.notes = "empty", ["No tensor op ran."]
        self._recording.evidence.device_lost = recorder.values.ranges.lost
        if recorder.values.ranges.lost:
            stage.notes.append(
                "The device stopped answering, so the last ops have no ranges and its tensors were not put back."
            )
        self._recording.unrecorded_ops = recorder.unrecorded
        self._recording.uses_threads = recorder.uses_threads
        if recorder.unrecorded:
            stage.notes.append(
                f"Recording stopped at {len(stage.nodes):,} ops; {recorder.unrecorded:,} more ran unrecorded."
            )
        program, settings = self._run.program, self._run.program.settings
        name_everything(recorder, program.names, self._modules)
        if not settings.autocast and (dtype := _half_in_use(stage)):
            self._recording.settings = replace(settings, dtype=dtype)
        if self._mode.initialised_lazy_module:
            stage.notes.append("A lazy module made its weights during this run, and keeps them.")
        if recorder.uses_threads:
            undone = "" if settings.recorded else ", and what they write into tensors is not undone"
            stage.notes.append(f"The code hands work to another thread. Those ops are not recorded{undone}.")
        if self._recording.uses_compile and settings.recorded:
            stage.notes.append("Compiled functions ran uncompiled while they were recorded, so results may differ.")
        stage.notes += path_notes(stage)
        self._recording.made_up_loss = outcome.made_up_loss
        for collector in self._collectors:
            collector.finish(stage)
        stage.notes += recorder.turned_off
        recorder.forget_collectors()
        keep_beside(self._recording, recorder.arguments)
        if unchanged:
            ids = provisional.drop(unchanged, stage, self._recording)
            for nodes in (nodes for runs in program.history.forward_ids.values() for nodes in runs):
                nodes[:] = [ids.get(node_id or "") for node_id in nodes]
        return stage

    def _failure(self, error: Exception, outcome: Outcome) -> Failure:
        failure = Failure(type(error).__name__, str(error), outcome.phase, frames.raised_at(error))
        culprits = [self._recorder.raiser_of(link) for link in frames.causes(error)]
        node = next((node for node in culprits if node), None)
        if node:
            if not node.id:
                self._recorder.log.add(node)
            failure.node_id, failure.phase = node.id, node.call.phase
            if node.kind not in ("group", "opaque"):
                failure.site = node.call.site
        elif any(is_optimizer_code(frame.f_code) for frame, _ in traceback.walk_tb(error.__traceback__)):
            failure.phase = "optimizer"
        failure.site = failure.site or (node.call.site if node else None)
        return failure


def _half_in_use(stage: Stage) -> str | None:
    """The dtype of the code's own regions or, failing those, of its half-precision results."""
    regions = Counter(node.autocast for node in stage.nodes if node.autocast in HALVES)
    results = (value.dtype for node in stage.nodes for value in node.outputs if value.dtype in HALVES)
    return next((dtype for dtype, _ in (regions or Counter(results)).most_common()), None)
