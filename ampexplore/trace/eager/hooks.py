"""Hooks on what neither mode sees: modules, custom Functions, regions, compiled code, optimizers and scalers."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, get_args

import torch
from torch import nn
from torch.optim import optimizer as optimizers
from torch.optim.lr_scheduler import LRScheduler

from ...model.graph import Scope, Site
from ...model.recording import Recording
from ..internals import frames
from ..internals.compat import GENERATED_FOR_OP
from ..internals.dispatcher import unobserved
from ..internals.hook_points import patched
from ..internals.ops import Args, Kwargs
from ..internals.structures import named_tensors
from .collectors.base import ScalerMethod
from .recorder import Recorder


class Hooks:
    """They are process-wide, so each asks whether the recorder is active on its thread.

    - `modules`: the module that ran in each scope.
    - `idle_regions`: by device, the first autocast region that could not apply to these tensors.
    """

    def __init__(self, recorder: Recorder, recording: Recording) -> None:
        self._recorder, self._recording = recorder, recording
        self.modules: dict[Scope, nn.Module] = {}
        self.idle_regions: dict[str, Site | None] = {}

    def install(self, stack: ExitStack) -> None:
        for hook in (self._modules, self._regions, self._compiled, self._optimizers, self._scalers):
            hook(stack)
        with self._recorder.optional("Showing custom Functions as groups"), ExitStack() as both_ways:
            self._functions(both_ways)
            stack.enter_context(both_ways.pop_all())

    def _modules(self, stack: ExitStack) -> None:
        """Module hooks would do, but they miss the module's own hooks and stay open when it raises."""
        recorder, call_module = self._recorder, nn.Module.__call__

        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling() or not recorder.is_active_here():
                return call_module(module, *args, **kwargs)
            recorder.undo.keep(module)
            calls = recorder.calls
            scope = Scope("module", type(module).__name__, calls.scope(calls.step()))
            if not recorder.unrecorded:
                self.modules[scope] = module
            return calls.in_module(scope, call_module, (module, *args), kwargs)

        stack.enter_context(patched(nn.Module, "__call__", call))

    def _functions(self, stack: ExitStack) -> None:
        from torch.autograd.function import BackwardCFunction

        from .functions import functions_intercepted

        recorder = self._recorder

        def around(cls: Any, args: Args, kwargs: Kwargs, run: Callable[[], Any], has_node: bool) -> Any:
            if cls.__name__.startswith(GENERATED_FOR_OP) or not recorder.is_active_here():
                return run()
            caller = recorder.caller()
            with unobserved():
                node = recorder.boundary(f"{cls.__name__}.forward", cls.__name__, (args, kwargs), caller)
                for _, tensor in named_tensors(args):
                    if not tensor.requires_grad:  # A C++ extension could write it unseen.
                        recorder.undo.keep_exposed(tensor)
                for collector in recorder.collectors:
                    collector.on_function(node, cls, args)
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
                    for collector in recorder.collectors:
                        collector.on_function(node, ctx._forward_cls, gradients)
                return recorder.through(node, lambda: stock(ctx, *gradients), visible=True)

            return backward

        stack.enter_context(functions_intercepted(around))
        for name in ("apply", "apply_boxed"):
            if stock := vars(BackwardCFunction).get(name):
                stack.enter_context(patched(BackwardCFunction, name, hooked_backward(stock)))

    def _regions(self, stack: ExitStack) -> None:
        settings, enter = self._recording.settings, torch.autocast.__enter__

        def enter_region(region: Any) -> Any:
            if (
                region.device not in (settings.device, settings.rules, *["cpu"] * settings.recorded)
                and self._recorder.is_active_here()
            ):
                self.idle_regions.setdefault(region.device, self._recorder.calls.written("", None).site)
            return enter(region)

        stack.enter_context(patched(torch.autocast, "__enter__", enter_region))

    def _compiled(self, stack: ExitStack) -> None:
        # A compiled function that runs under a mode would stay uncompiled for good.
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        eval_frame = torch._dynamo.eval_frame
        if (stock := getattr(eval_frame, "_callback_from_stance", None)) is None:
            return

        def callback_from_stance(callback: Any) -> Any:
            chosen = stock(callback)
            if callback and chosen is None and self._recorder.is_active_here():
                self._recording.uses_compile = True
            return chosen

        stack.enter_context(patched(eval_frame, "_callback_from_stance", callback_from_stance))

    def _optimizers(self, stack: ExitStack) -> None:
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

    def _scalers(self, stack: ExitStack) -> None:
        running: set[tuple[int, str]] = set()  # A subclass may call the method that it overrides.

        def reported(name: ScalerMethod, method: Any) -> Any:
            @functools.wraps(method)
            def call(scaler: torch.amp.GradScaler, *args: Any, **kwargs: Any) -> Any:
                if (key := (id(scaler), name)) in running or not self._recorder.is_active_here():
                    return method(scaler, *args, **kwargs)
                self._recorder.undo.keep(scaler)
                for collector in self._recorder.collectors:
                    collector.before_scaler(name, scaler)
                running.add(key)
                try:
                    result = method(scaler, *args, **kwargs)
                finally:
                    running.remove(key)
                for collector in self._recorder.collectors:
                    collector.after_scaler(name, scaler)
                return result

            return call

        kinds: list[type] = [torch.amp.GradScaler]
        for kind in kinds:
            kinds += kind.__subclasses__()
            for name in filter(vars(kind).__contains__, get_args(ScalerMethod)):
                stack.enter_context(patched(kind, name, reported(name, vars(kind)[name])))


def _defined_at(function: Any) -> Site | None:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return frames.pick_sites([(code.co_filename, code.co_firstlineno)])[0] if code else None
