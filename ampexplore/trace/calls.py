"""Knows whose op is running: the user's call, its module and line, and the phase of the step."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from ..model.graph import GRADIENT_SUM, Call, Node, Phase, Scope, Site
from . import frames
from .compat import C
from .ops import Args, Kwargs, describe
from .program import Run
from .sequence import Sequence

_OPTIMIZER_FILES = ("optim/", "nn/utils/clip_grad.py", "amp/grad_scaler.py")
_SCALER_FORWARD = ("scale", "_lazy_init_scale_growth_tracker", "apply_scale")
_BACKWARD_CALLS = (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad)


@dataclass(slots=True)
class Pending:
    """A torch function that has been entered. It becomes a Call when its first op runs."""

    func: Any
    args: Args
    kwargs: Kwargs
    call: Call | None = None
    last: Node | None = None
    by_custom_fwd: bool = False


@dataclass(slots=True)
class Step:
    """A node of the autograd graph. Once it is `done`, the engine is adding up its gradients."""

    name: str
    forward: Node | None
    keeps_graph: bool
    leaf: torch.Tensor | None = None
    call: Call | None = None
    done: bool = False
    casts: list[Node] = field(default_factory=list)


class _Thread(threading.local):
    """Backward may run on another thread, so nothing that it needs from forward is kept here."""

    def __init__(self) -> None:
        self.pending: Pending | None = None
        self.scope: Scope | None = None
        self.optimizing = False


class Calls:
    def __init__(self, sequence: Sequence, fallback: Site | None) -> None:
        self.thread = _Thread()
        self._sequence, self._fallback = sequence, fallback
        self._steps: dict[Any, Step] = {}

    def step(self) -> Step | None:
        """The autograd node that this thread is executing."""
        running = C._current_autograd_node()
        if running is None:
            return None
        if running not in self._steps:  # The engine was started from C++, so no one has seen its graph.
            self._steps[running] = Step(running.name(), self._sequence.forward_of(running), False)
        return self._steps[running]

    def current(self, op_name: str, step: Step | None) -> Call:
        """The call that the next op belongs to."""
        pending = self.thread.pending
        if pending is not None:
            if pending.call is None:
                pending.call = self.written(call_name(pending.func), step, pending)
            return pending.call
        if step is None or self.thread.scope is not None:
            return self.written(op_name, step)
        if step.call is None:
            step.call = _engine_call(step)
        return step.call

    def written(self, name: str, step: Step | None, pending: Pending | None = None) -> Call:
        """A call made from Python, placed by the frames that are on the stack now."""
        call = Call(name, scope=self.scope(step))
        stack: list[tuple[str, int]] = []
        is_checkpoint = is_optimizer = False
        for frame in frames.outward(sys._getframe(1)):
            code = frame.f_code
            owner = frames.owner(code.co_filename)
            if owner == "ours":
                if code is Run.attempt.__code__ or code.co_name == "run_backward":
                    break
            elif owner == "torch":
                is_checkpoint |= frames.in_torch_file(code.co_filename, "utils/checkpoint.py")
                if not stack:
                    is_optimizer |= is_optimizer_code(code)
                    if pending and code.co_name == "_cast":
                        pending.by_custom_fwd = True
            elif owner != "python":
                stack.append((code.co_filename, frame.f_lineno))
                if owner == "user" and step is None:
                    break
        call.site, call.user_site = frames.pick_sites(stack)
        if call.site is None:
            call.site = step.forward.call.site if step and step.forward else self._fallback
        if pending:
            arguments = (*pending.args, *pending.kwargs.values())
            call.names_dtype = any(isinstance(argument, torch.dtype) for argument in arguments)
        call.phase = self._phase(step, pending, is_checkpoint, is_optimizer)
        return call

    def scope(self, step: Step | None) -> Scope | None:
        if self.thread.scope is None and step and step.forward:
            return step.forward.call.scope
        return self.thread.scope

    @contextmanager
    def inside(self, scope: Scope | None, pending: Pending | None = None) -> Iterator[None]:
        thread = self.thread
        before = thread.scope, thread.pending
        try:
            thread.scope, thread.pending = scope, pending
            yield
        finally:
            thread.scope, thread.pending = before

    @contextmanager
    def in_backward(self, graph: list[Any], keeps_graph: bool, on_done: Callable[[Step, Any], None]) -> Iterator[None]:
        """Only a hook tells where a node's own ops end and the engine's additions begin."""

        def finisher(step: Step) -> Callable[[Any, Any], None]:
            def finish(gradients: Any, _: Any) -> None:
                on_done(step, gradients)
                step.done, step.call = True, None

            return finish

        outer = self._steps
        with ExitStack() as stack:
            stack.callback(setattr, self, "_steps", outer)
            self._steps = dict(outer)
            for node in graph:
                leaf = node.variable if isinstance(node, C._functions.AccumulateGrad) else None
                step = self._steps[node] = Step(node.name(), self._sequence.forward_of(node), keeps_graph, leaf)
                if leaf is None:
                    stack.callback(node.register_hook(finisher(step)).remove)
            with self.inside(None):
                yield

    def _phase(self, step: Step | None, pending: Pending | None, checkpoint: bool, optimizer: bool) -> Phase:
        if optimizer or self.thread.optimizing:
            return "optimizer"
        if pending and any(pending.func is known for known in _BACKWARD_CALLS):
            return "backward"
        if step is None:
            return "forward"
        # Grad mode is off in backward, unless someone runs forward again to differentiate it.
        return "recompute" if checkpoint or (torch.is_grad_enabled() and not step.keeps_graph) else "backward"


def _engine_call(step: Step) -> Call:
    name = GRADIENT_SUM if step.done else step.name.rpartition("::")[2]
    if step.forward is None:
        return Call(name, "backward")
    forward = step.forward.call
    scope = forward.scope
    if step.forward.kind in ("group", "opaque") and scope:
        scope = scope.parent
    return Call(name, "backward", scope, forward.site, forward.user_site)


def is_optimizer_code(code: Any) -> bool:
    return frames.in_torch_file(code.co_filename, *_OPTIMIZER_FILES) and code.co_name not in _SCALER_FORWARD


def call_name(func: Any) -> str:
    """A torch function by the name that users know: "linear", "T", "getitem", "mylib.scale"."""
    if isinstance(func, torch._ops.OpOverload):
        return describe(func).base
    if isinstance(func, torch._ops.OpOverloadPacket):
        return str(func).removeprefix("aten.")
    name: str = getattr(func, "__name__", type(func).__name__)
    if name in ("__get__", "__set__"):
        descriptor = func.__self__
        name = getattr(descriptor, "fget", descriptor).__name__
    return name[2:-2] if name.startswith("__") and name.endswith("__") else name
