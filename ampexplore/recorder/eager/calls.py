"""Knows whose op is running: the user's call, its module and line, and the phase of the step."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch

from ...model.graph import GRADIENT_STORE, GRADIENT_SUM, Call, Node, Phase, Scope, Site, engine_call
from ...model.repair import PASTED_FRAMES
from ...runtime.internals import frames
from ...runtime.internals.autograd import AccumulateGrad, in_backward, running_node
from ...runtime.internals.compat import BACKWARD_CALLS
from ...runtime.internals.ops import Args, Kwargs, OpOverload, OpOverloadPacket, describe
from ...runtime.program.run import Run
from .sequence import Sequence

_OPTIMIZER_FILES = ("optim/", "nn/utils/clip_grad.py", "amp/grad_scaler.py", "distributed/fsdp/sharded_grad_scaler.py")
_SCALER_FORWARD = ("scale", "_lazy_init_scale_growth_tracker", "apply_scale")
# By the first word of a function's name.
_ROUTINES = {"unscale": "unscale", "clip": "clip", "update": "update", "zero": "zero_grad"}
_ROLES: dict[str, str] = {}


@dataclass(slots=True)
class Pending:
    """A torch function that has been entered. It becomes a Call when its first op runs. `last`: its latest op."""

    func: Any
    args: Args
    kwargs: Kwargs
    call: Call | None = None
    last: int | None = None
    by_custom_fwd: bool = False
    # Autocast turns it on for the casts that it caches, so the first op cannot tell.
    grad_enabled: bool = field(default_factory=torch.is_grad_enabled)


@dataclass(slots=True)
class BackwardStep:
    """A node of the autograd graph. Once it is `done`, the engine is adding up its gradients."""

    forward: Node | None
    call: Call
    keeps_graph: bool
    leaf: torch.Tensor | None = None
    done: bool = False


Steps = dict[Any, BackwardStep]  # By autograd's own node.
_Lines = tuple[tuple[str, int], ...]


class _Thread(threading.local):
    """Backward may run on another thread, so nothing that it needs from forward is kept here.

    `entry` is the frame of the innermost module call, and the lines beyond it that can be sites.
    """

    def __init__(self) -> None:
        self.pending: Pending | None = None
        self.scope: Scope | None = None
        self.entry: tuple[FrameType | None, _Lines] = None, ()
        self.optimizing = ""  # As "AdamW.step", while that runs.


class Calls:
    def __init__(self, sequence: Sequence, fallback: Site | None) -> None:
        self.thread = _Thread()
        self._sequence, self._fallback = sequence, fallback
        self._steps: Steps = {}
        self._sites: dict[_Lines, tuple[Site | None, Site | None]] = {}
        self._keeps_graph, self._starter = False, threading.get_ident()

    def step(self) -> BackwardStep | None:
        """The autograd node that this thread is executing."""
        if (running := running_node()) is None:
            return None
        return self._steps.get(running) or self._steps.setdefault(running, self._new_step(running))

    def current(self, op_name: str, step: BackwardStep | None) -> Call:
        """The call that the next op belongs to."""
        pending = self.thread.pending
        if pending is not None:
            if pending.call is None:
                pending.call = self.written(call_name(pending.func), step, pending)
            return pending.call
        return step.call if step and self.thread.scope is None else self.written(op_name, step)

    def written(self, name: str, step: BackwardStep | None, pending: Pending | None = None) -> Call:
        """A call made from Python, placed by the frames that are on the stack now."""
        lines, roles = self._look_outward(sys._getframe(2), to_the_end=step is not None)
        site, user_site = self._sites.get(lines) or self._sites.setdefault(lines, frames.pick_sites(lines))
        if site is None:
            site = step.forward.call.site if step and step.forward else self._fallback
        call = Call(name, self._phase(step, pending, roles), self.scope(step), site, user_site)
        if call.phase == "optimizer":
            call.routine = self.thread.optimizing or _routine(sys._getframe(2))
        if pending:
            pending.by_custom_fwd = "custom_fwd" in roles
            call.names_dtype = torch.dtype in map(type, (*pending.args, *pending.kwargs.values()))
        return call

    def scope(self, step: BackwardStep | None) -> Scope | None:
        scope = self.thread.scope
        return step.forward.call.scope if scope is None and step and step.forward else scope

    def in_module(self, scope: Scope, run: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        """Run a module. The frames around it stay as they are meanwhile, so they are read only once."""
        thread = self.thread
        before = thread.scope, thread.pending, thread.entry
        try:
            thread.entry = sys._getframe(), self._look_outward(sys._getframe(1))[0]
            thread.scope, thread.pending = scope, None
            return run(*args, **kwargs)
        finally:
            thread.scope, thread.pending, thread.entry = before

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
    def in_backward(self, graph: list[Any], keeps_graph: bool) -> Iterator[Steps]:
        """Only a hook tells where a node's own ops end and the engine's additions begin."""

        def finish(*_: Any) -> None:
            if step := self.step():
                step.done, step.call = True, engine_call(GRADIENT_SUM, step.forward)

        outer = self._steps, self._keeps_graph, self._starter
        with ExitStack() as stack:
            for node in _before_joins(graph):
                stack.callback(node.register_hook(finish).remove)
            try:
                self._keeps_graph, self._starter = keeps_graph, threading.get_ident()
                self._steps = {node: self._new_step(node) for node in graph}
                with self.inside(None):
                    yield self._steps
            finally:
                self._steps, self._keeps_graph, self._starter = outer

    def _new_step(self, node: Any) -> BackwardStep:
        if type(node) is AccumulateGrad:
            return BackwardStep(None, Call(GRADIENT_STORE, "backward"), self._keeps_graph, node.variable)
        forward = self._sequence.forward_of(node, self._starter)
        return BackwardStep(forward, engine_call(node.name().rpartition("::")[2], forward), self._keeps_graph)

    def _look_outward(self, frame: FrameType | None, to_the_end: bool = False) -> tuple[_Lines, tuple[str, ...]]:
        """The lines that can be sites, and the roles of torch's frames on the way to them."""
        lines: _Lines = ()
        roles: tuple[str, ...] = ()
        entry, beyond = (None, ()) if to_the_end else self.thread.entry
        while frame is not None:
            if frame is entry:
                return lines + beyond[-1:] if lines else beyond, roles
            file = frame.f_code.co_filename
            if (role := _ROLES.get(file) or _role_of(file)) == "plain" or frame.f_code.co_name in PASTED_FRAMES:
                pass
            elif role == "user" or (role == "library" and not lines):
                lines += ((file, frame.f_lineno),)
                if role == "user" and not to_the_end:
                    break
            elif role == "runner" and frame.f_code.co_name in ("attempt", "run_backward"):
                break
            elif role == "checkpoint" or (role == "optimizer" and not lines and is_optimizer_code(frame.f_code)):
                roles += (role,)
            elif role == "amp" and not lines and frame.f_code.co_name == "_cast":
                roles += ("custom_fwd",)
            frame = frame.f_back
        return lines, roles

    def _phase(self, step: BackwardStep | None, pending: Pending | None, roles: tuple[str, ...]) -> Phase:
        if "optimizer" in roles or self.thread.optimizing:
            return "optimizer"
        if pending and pending.func in BACKWARD_CALLS:
            return "backward"
        if step is None:  # DDP and FSDP reduce gradients in the engine's last callbacks.
            return "forward" if not in_backward() else "backward"
        # Grad mode is off in backward, unless someone runs forward again to differentiate it.
        grad_enabled = pending.grad_enabled if pending else torch.is_grad_enabled()
        return "recompute" if "checkpoint" in roles or (grad_enabled and not step.keeps_graph) else "backward"


def _before_joins(graph: list[Any]) -> set[Any]:
    """The autograd nodes that give a gradient which is added to another."""
    first: dict[Any, Any] = {}
    found = set()
    for node in graph:
        for edge in node.next_functions:
            if edge in first:
                found |= {node, first[edge]}
            elif edge[0] is not None:
                first[edge] = node
    return found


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


def _routine(frame: FrameType | None) -> str:
    """By the innermost of torch's functions that is in `_ROUTINES`. A scaler's step counts as its optimizer's."""
    for outer in frames.outward(frame):
        code = outer.f_code
        if is_optimizer_code(code) and (found := _ROUTINES.get(code.co_name.strip("_").partition("_")[0])):
            return found
        if is_optimizer_code(code) and code.co_name == "step" and "optimizer" in outer.f_locals:
            return f"{type(outer.f_locals['optimizer']).__name__}.step"
    return ""


def is_optimizer_code(code: Any) -> bool:
    return frames.in_torch_file(code.co_filename, *_OPTIMIZER_FILES) and code.co_name not in _SCALER_FORWARD


def call_name(func: Any) -> str:
    """A torch function by the name that users know: "linear", "T", "getitem", "mylib.scale"."""
    if isinstance(func, OpOverload):
        return describe(func).base
    if isinstance(func, OpOverloadPacket):
        return str(func).removeprefix("aten.")
    name: str = getattr(func, "__name__", type(func).__name__)
    if name in ("__get__", "__set__"):
        descriptor = func.__self__
        name = getattr(descriptor, "fget", descriptor).__name__
    return name[2:-2] if name.startswith("__") and name.endswith("__") else name
