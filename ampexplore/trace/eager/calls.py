"""Knows whose op is running: the user's call, its module and line, and the phase of the step."""

from __future__ import annotations

import sys
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from ...model.graph import GRADIENT_SUM, Call, Node, Phase, Scope, Site
from .. import frames
from ..compat import C
from ..ops import Args, Kwargs, describe
from ..program import Run
from .sequence import Sequence

_OPTIMIZER_FILES = ("optim/", "nn/utils/clip_grad.py", "amp/grad_scaler.py")
_SCALER_FORWARD = ("scale", "_lazy_init_scale_growth_tracker", "apply_scale")
_BACKWARD_CALLS = frozenset(map(id, (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad)))
_ROLES: dict[str, str] = {}


@dataclass(slots=True)
class Pending:
    """A torch function that has been entered. It becomes a Call when its first op runs."""

    func: Any
    args: Args
    kwargs: Kwargs
    call: Call | None = None
    last: Node | None = None
    by_custom_fwd: bool = False
    # Autocast turns it on for the casts that it caches, so the first op cannot tell.
    grad_enabled: bool = field(default_factory=torch.is_grad_enabled)


@dataclass(slots=True)
class Step:
    """A node of the autograd graph. Once it is `done`, the engine is adding up its gradients."""

    name: str
    forward: Node | None
    keeps_graph: bool
    leaf: torch.Tensor | None = None
    call: Call | None = None
    done: bool = False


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
        self._keeps_graph, self._starter = False, threading.get_ident()

    def step(self) -> Step | None:
        """The autograd node that this thread is executing."""
        running = C._current_autograd_node()
        if running is None:
            return None
        if (step := self._steps.get(running)) is None:
            leaf = running.variable if isinstance(running, C._functions.AccumulateGrad) else None
            forward = None if leaf is not None else self._sequence.forward_of(running, self._starter)
            step = self._steps[running] = Step(running.name(), forward, self._keeps_graph, leaf)
        return step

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
        frame: Any = sys._getframe(1)
        while frame is not None:
            file = frame.f_code.co_filename
            role = _ROLES.get(file) or _role_of(file)
            if role == "library":
                if not stack:
                    stack.append((file, frame.f_lineno))
            elif role == "plain":
                pass
            elif role == "user":
                stack.append((file, frame.f_lineno))
                if step is None:
                    break
            elif role == "runner":
                if frame.f_code.co_name in ("attempt", "run_backward"):
                    break
            elif role == "checkpoint":
                is_checkpoint = True
            elif role == "optimizer" and not stack:
                is_optimizer |= is_optimizer_code(frame.f_code)
            elif role == "amp" and pending and not stack and frame.f_code.co_name == "_cast":
                pending.by_custom_fwd = True
            frame = frame.f_back
        call.site, call.user_site = frames.pick_sites(stack)
        if call.site is None:
            call.site = step.forward.call.site if step and step.forward else self._fallback
        if pending:
            arguments = (*pending.args, *pending.kwargs.values())
            call.names_dtype = torch.dtype in map(type, arguments)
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
    def in_backward(self, graph: list[Any], keeps_graph: bool) -> Iterator[None]:
        """Only a hook tells where a node's own ops end and the engine's additions begin."""

        def finish(*_: Any) -> None:
            if step := self.step():
                step.done, step.call = True, None

        edges = [[edge for edge in node.next_functions if edge[0] is not None] for node in graph]
        arrivals = Counter(edge for leaving in edges for edge in leaving)
        joins = {edge for edge, count in arrivals.items() if count > 1}
        outer = self._steps, self._keeps_graph, self._starter
        with ExitStack() as stack:
            for node, leaving in zip(graph, edges, strict=True):
                if not joins.isdisjoint(leaving):
                    stack.callback(node.register_hook(finish).remove)
            try:
                self._steps, self._keeps_graph, self._starter = {}, keeps_graph, threading.get_ident()
                with self.inside(None):
                    yield
            finally:
                self._steps, self._keeps_graph, self._starter = outer

    def _phase(self, step: Step | None, pending: Pending | None, checkpoint: bool, optimizer: bool) -> Phase:
        if optimizer or self.thread.optimizing:
            return "optimizer"
        if pending and id(pending.func) in _BACKWARD_CALLS:
            return "backward"
        if step is None:  # DDP and FSDP reduce gradients in the engine's last callbacks.
            return "forward" if C._current_graph_task_id() == -1 else "backward"
        # Grad mode is off in backward, unless someone runs forward again to differentiate it.
        grad_enabled = pending.grad_enabled if pending else torch.is_grad_enabled()
        return "recompute" if checkpoint or (grad_enabled and not step.keeps_graph) else "backward"


def _role_of(file: str) -> str:
    """What a frame of this file tells about the calls within it."""
    role: str = frames.owner(file)
    if file == Run.attempt.__code__.co_filename:
        role = "runner"
    elif frames.in_torch_file(file, "utils/checkpoint.py"):
        role = "checkpoint"
    elif frames.in_torch_file(file, *_OPTIMIZER_FILES):
        role = "optimizer"
    elif frames.in_torch_file(file, "amp/autocast_mode.py"):
        role = "amp"
    elif role not in ("user", "library"):
        role = "plain"
    _ROLES[file] = role
    return role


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
