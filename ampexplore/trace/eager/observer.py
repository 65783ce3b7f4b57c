"""Captures the eager stage."""

from __future__ import annotations

import functools
import inspect
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, get_args

import torch
from torch import nn
from torch._dynamo import eval_frame
from torch.autograd.function import BackwardCFunction
from torch.optim import optimizer as optimizers
from torch.optim.lr_scheduler import LRScheduler

from ...model.dtypes import AUTOCAST_DTYPES
from ...model.graph import Failure, Scope, Site, Stage
from ...model.recording import Recording
from .. import dynamo_tables, frames
from ..compat import patched, unobserved
from ..control_flow import compiling_for_torch
from ..decomposition.notes import ArgumentWitness
from ..ops import Args, Kwargs
from ..program import Outcome, Program, Run
from ..structures import named_tensors
from .calls import is_optimizer_code
from .distributed import DistributedWitness
from .evidence import EvidenceWitness
from .function_mode import CallMode
from .functions import functions_intercepted
from .limits import LimitsWitness
from .paths import path_notes
from .recorder import Recorder
from .saved import SavedWitness
from .scaler import ScalerWitness
from .steps import StepWitness
from .witness import ScalerMethod

WITNESSES = (
    ArgumentWitness,
    DistributedWitness,
    EvidenceWitness,
    LimitsWitness,
    SavedWitness,
    ScalerWitness,
    StepWitness,
)

_GENERATED_FOR_OP = "GeneratedBackwardFor_"


def trace_eager(program: Program, recording: Recording) -> tuple[Stage, Outcome]:
    with program.isolated() as run:
        observer = EagerObserver(run, recording)
        with observer.hooks():
            outcome = run.step(program.fn, program.settings.mode, observer)
        return observer.stage(outcome), outcome


class EagerObserver:
    """The two modes, and hooks on what neither of them sees."""

    def __init__(self, run: Run, recording: Recording) -> None:
        self._run, self._recording = run, recording
        self._mode = CallMode()
        self._recorder = self._mode.recorder = Recorder(run, self._mode.present)
        self._witnesses = self._recorder.witnesses = [kind(run, self._recorder, recording) for kind in WITNESSES]
        self._modules: dict[Scope, nn.Module] = {}
        self._idle_regions: dict[str, Site | None] = {}

    def is_active_here(self) -> bool:
        return self._recorder.is_active_here()

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._recorder.sequence.skip()
        with self._mode, self._recorder:
            yield

    @contextmanager
    def in_backward(self, steps: list[Any], keeps_graph: bool) -> Iterator[None]:
        with self._recorder.calls.in_backward(steps, keeps_graph) as known:
            with unobserved():
                for witness in self._witnesses:
                    witness.on_backward(known)
            with self._mode.present():
                yield

    @contextmanager
    def hooks(self) -> Iterator[None]:
        dynamo_tables.fill_before_patching()
        with ExitStack() as stack:
            stack.enter_context(patched(torch.overrides, "has_torch_function", self._mode.has_other_overrides))
            self._hook_modules(stack)
            self._hook_functions(stack)
            self._hook_regions(stack)
            self._hook_compiled(stack)
            stack.enter_context(compiling_for_torch(self._mode.absent))
            self._hook_optimizers(stack)
            self._hook_scalers(stack)
            for witness in self._witnesses:
                witness.hook(stack)
            yield

    def _hook_modules(self, stack: ExitStack) -> None:
        """Module hooks would do, but they miss the module's own hooks and stay open when it raises."""
        recorder, call_module = self._recorder, nn.Module.__call__

        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling() or not recorder.is_active_here():
                return call_module(module, *args, **kwargs)
            recorder.undo.keep(module)
            calls = recorder.calls
            scope = Scope("module", type(module).__name__, calls.scope(calls.step()))
            if not recorder.unrecorded:
                self._modules[scope] = module
            return calls.in_module(scope, call_module, (module, *args), kwargs)

        stack.enter_context(patched(nn.Module, "__call__", call))

    def _hook_functions(self, stack: ExitStack) -> None:
        recorder = self._recorder

        def around(cls: Any, args: Args, kwargs: Kwargs, run: Callable[[], Any], has_node: bool) -> Any:
            if cls.__name__.startswith(_GENERATED_FOR_OP) or not recorder.is_active_here():
                return run()
            caller = recorder.caller()
            with unobserved():
                node = recorder.boundary(f"{cls.__name__}.forward", cls.__name__, (args, kwargs), caller)
                for _, tensor in named_tensors(args):
                    if not tensor.requires_grad:  # A C++ extension could write it unseen.
                        recorder.undo.keep_exposed(tensor)
                for witness in recorder.witnesses:
                    witness.on_function(node, cls, args)
            recorder.sequence.claim(node, ahead=0 if has_node else 1)
            return recorder.through(node, run, visible=True)

        def hooked_backward(stock: Any) -> Any:
            def backward(ctx: Any, *gradients: Any) -> Any:
                step = recorder.calls.step()
                if step is None or not recorder.is_active_here():
                    return stock(ctx, *gradients)
                name = step.forward.call.name if step.forward else ctx._forward_cls.__name__
                caller = recorder.caller()
                with unobserved():
                    node = recorder.boundary(f"{name}.backward", name, gradients, caller)
                if step.forward and step.forward.kind in ("group", "opaque"):
                    node.call.scope = step.forward.call.scope
                node.call.site = _defined_at(ctx._forward_cls.backward) or node.call.site
                with unobserved():
                    for witness in recorder.witnesses:
                        witness.on_function(node, ctx._forward_cls, gradients)
                return recorder.through(node, lambda: stock(ctx, *gradients), visible=True)

            return backward

        stack.enter_context(functions_intercepted(around))
        for name in ("apply", "apply_boxed"):
            if stock := vars(BackwardCFunction).get(name):
                stack.enter_context(patched(BackwardCFunction, name, hooked_backward(stock)))

    def _hook_regions(self, stack: ExitStack) -> None:
        settings, enter = self._run.program.settings, torch.autocast.__enter__

        def enter_region(region: Any) -> Any:
            if (
                region.device not in (settings.device, settings.rules, *["cpu"] * settings.recorded)
                and self._recorder.is_active_here()
            ):
                self._idle_regions.setdefault(region.device, self._recorder.calls.written("", None).site)
            return enter(region)

        stack.enter_context(patched(torch.autocast, "__enter__", enter_region))

    def _hook_compiled(self, stack: ExitStack) -> None:
        # A compiled function that runs under a mode would stay uncompiled for good.
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        if (stock := getattr(eval_frame, "_callback_from_stance", None)) is None:
            return

        def callback_from_stance(callback: Any) -> Any:
            chosen = stock(callback)
            if callback and chosen is None and self._recorder.is_active_here():
                self._recording.uses_compile = True
            return chosen

        stack.enter_context(patched(eval_frame, "_callback_from_stance", callback_from_stance))

    def _hook_optimizers(self, stack: ExitStack) -> None:
        recorder = self._recorder

        def apart(closure: Any) -> Any:
            """A closure runs forward and backward, within the optimizer's step."""

            def run() -> Any:
                thread = recorder.calls.thread
                before, thread.optimizing = thread.optimizing, False
                try:
                    return closure()
                finally:
                    thread.optimizing = before

            return run if callable(closure) else closure

        def before_step(optimizer: Any, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
            if not recorder.is_active_here():
                return None
            recorder.undo.keep(optimizer)
            recorder.calls.thread.optimizing = True
            if "closure" in kwargs:
                return args, kwargs | {"closure": apart(kwargs["closure"])}
            return (*args[:1], *map(apart, args[1:2]), *args[2:]), kwargs

        def after_step(*_: Any) -> None:
            recorder.calls.thread.optimizing = False

        stack.callback(optimizers.register_optimizer_step_pre_hook(before_step).remove)
        stack.callback(optimizers.register_optimizer_step_post_hook(after_step).remove)
        advance = LRScheduler.step

        @functools.wraps(advance)
        def advance_undoably(scheduler: LRScheduler, *args: Any, **kwargs: Any) -> None:
            if recorder.is_active_here():
                recorder.undo.keep(scheduler)
                recorder.undo.keep(scheduler.optimizer)
            advance(scheduler, *args, **kwargs)

        stack.enter_context(patched(LRScheduler, "step", advance_undoably))

    def _hook_scalers(self, stack: ExitStack) -> None:
        def witnessed(name: ScalerMethod, method: Any) -> Any:
            @functools.wraps(method)
            def call(scaler: torch.amp.GradScaler, *args: Any, **kwargs: Any) -> Any:
                if not self.is_active_here():
                    return method(scaler, *args, **kwargs)
                self._recorder.undo.keep(scaler)
                for witness in self._witnesses:
                    witness.before_scaler(name, scaler)
                result = method(scaler, *args, **kwargs)
                for witness in self._witnesses:
                    witness.after_scaler(name, scaler)
                return result

            return call

        scaler = torch.amp.GradScaler
        for name in get_args(ScalerMethod):
            stack.enter_context(patched(scaler, name, witnessed(name, getattr(scaler, name))))

    def stage(self, outcome: Outcome) -> Stage:
        recorder = self._recorder
        stage = Stage("eager", recorder.nodes, notes=list(outcome.notes))
        if outcome.exception:
            stage.status, stage.failure = "failed", self._failure(outcome.exception, outcome)
        elif not stage.nodes:
            stage.status, stage.notes = "empty", ["No tensor op ran."]
        if recorder.unrecorded:
            stage.notes.append(
                f"Recording stopped at {len(stage.nodes):,} ops; {recorder.unrecorded:,} more ran unrecorded."
            )
        with unobserved():
            recorder.values.ranges.fetch()
        recorder.mark_engine_casts()
        self._name_everything(stage)
        program = self._run.program
        if not program.settings.autocast and (dtype := _half_in_use(stage)):
            self._recording.settings = program.settings = replace(program.settings, dtype=dtype)
        settings = program.settings
        for device, site in self._idle_regions.items():
            place = f" at {frames.label(site.file)}:{site.line}" if site else ""
            hint = f" rules={device!r} imitates that device." if settings.device == "cpu" else ""
            stage.notes.append(
                f"The autocast region{place} is for {device}, and does nothing to tensors on "
                f"{settings.device}.{hint if device in ('cuda', 'xpu', 'mps') else ''}"
            )
        if self._mode.initialised_lazy_module:
            stage.notes.append("A lazy module made its weights during this run, and keeps them.")
        if self._recording.uses_compile and settings.recorded:
            stage.notes.append("Compiled functions ran uncompiled while they were recorded, so results may differ.")
        stage.notes += path_notes(stage)
        self._recording.made_up_loss = outcome.made_up_loss
        for witness in self._witnesses:
            witness.finish(stage)
        recorder.forget_witnesses()
        return stage

    def _failure(self, error: Exception, outcome: Outcome) -> Failure:
        failure = Failure(type(error).__name__, str(error), outcome.phase, frames.raised_at(error))
        culprits = [self._recorder.raiser_of(link) for link in frames.causes(error)]
        node = next((node for node in culprits if node), None)
        if node:
            if not node.id:
                self._recorder.append(node)
            failure.node_id, failure.phase = node.id, node.call.phase
            if node.kind not in ("group", "opaque"):
                failure.site = node.call.site
        elif any(is_optimizer_code(frame.f_code) for frame, _ in traceback.walk_tb(error.__traceback__)):
            failure.phase = "optimizer"
        failure.site = failure.site or (node.call.site if node else None)
        return failure

    def _name_everything(self, stage: Stage) -> None:
        names, recorder = self._run.program.names, self._recorder
        outside = [(tensor, value) for ref, value in recorder.values.outside if (tensor := ref()) is not None]
        # A weightless module that is made on the fly, such as a loss, counts as a part of its caller.
        called = [m for scope, m in self._modules.items() if scope.parent is None or any(True for _ in m.parameters())]
        names.settle(called, {id(tensor) for tensor, _ in outside})
        for tensor, value in outside:
            value.name, value.role = names.of(tensor)
        for ref, value in recorder.gradients:
            if (leaf := ref()) is not None and (name := names.of(leaf)[0]):
                value.name, value.role = f"{name}.grad", "gradient"
        placed: set[Scope] = set()

        def place(scope: Scope | None) -> str:
            if scope is not None and scope not in placed:
                placed.add(scope)
                path, outer = names.path(self._modules[scope]) if scope in self._modules else None, place(scope.parent)
                scope.module = outer if path is None else path
            return scope.module if scope else ""

        for scope in {node.call.scope for node in stage.nodes}:
            place(scope)


def _half_in_use(stage: Stage) -> str | None:
    """The dtype of the code's own regions or, failing those, of its half-precision results."""
    regions = Counter(node.autocast for node in stage.nodes if node.autocast in AUTOCAST_DTYPES)
    results = (value.dtype for node in stage.nodes for value in node.outputs if value.dtype in AUTOCAST_DTYPES)
    return next((dtype for dtype, _ in (regions or Counter(results)).most_common()), None)


def _defined_at(function: Any) -> Site | None:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return frames.pick_sites([(code.co_filename, code.co_firstlineno)])[0] if code else None
