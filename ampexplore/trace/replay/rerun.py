"""Runs a program again with no trace: as it is, or under a plan."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch

from ...analysis.coarseness import can_undo_float8
from ...model.graph import Phase
from ...model.recording import Recording
from ..internals import frames
from ..internals.compat import HALF_DTYPES, C
from ..internals.control_flow import compiling_for_torch
from ..internals.dispatcher import unobserved
from ..internals.keys import Caller
from ..internals.ops import Args, Kwargs, Op
from ..program.dispatch import TransparentDispatchMode
from ..program.interrupts import CleanUp
from ..program.outputs import outputs_in as outputs_in
from ..program.program import Program
from ..program.run import Run
from ..stats.distance import at_least_float32
from .changes import Changes
from .interceptor import Interceptor
from .plan import Plan
from .rng import RngReplay, is_random
from .tape import Watcher
from .upcast import scaled_mm_in_float32


@dataclass(slots=True)
class Rerun:
    """What one run gave.

    - `outputs`: the tensors and Python floats in what it `returned`, as tensors, by their place.
    - `gradients`: by the name of their parameter or input, as backward left them, in at least
      float32 and with the capture's loss scale divided out.
    - `changes`: by name, of a sample of each weight and buffer that it changed.
    - `phase`: where `exception` was raised. `ran_own_backward`: the code called backward itself.
    - `leak`: the first operator that computed in half precision. A float32 run has one only where no mode reaches.
    - `is_rerun`: False where the capture's own results stand in for a run.
    """

    outputs: dict[str, torch.Tensor] = field(default_factory=dict)
    gradients: dict[str, torch.Tensor] = field(default_factory=dict)
    exception: Exception | None = None
    phase: Phase = "forward"
    ran_own_backward: bool = False
    leak: str | None = None
    is_rerun: bool = False
    returned: Any = None
    changes: dict[str, torch.Tensor] = field(default_factory=dict)
    draws: RngReplay = field(default_factory=lambda: RngReplay([]))


class _NoBackward(Exception):
    """Ends a run of which only forward is wanted."""


def rerun(
    program: Program,
    recording: Recording,
    plan: Plan | None = None,
    watcher: Watcher | None = None,
    backward: bool = True,
) -> Rerun:
    """Run the program on the random numbers of its recording, and undo its effects.

    `backward=False` leaves out the backward pass that would be added after the user's code.
    """
    result = Rerun(is_rerun=True, draws=RngReplay(recording.stages["eager"].nodes))
    interceptor = Interceptor(plan, watcher) if plan else None
    if plan and plan.default and can_undo_float8(recording):
        plan.default.undo_float8()
    with program.isolated() as isolation, torch.compiler.set_stance("force_eager"), CleanUp() as stack:
        run, changes = Run(program, *isolation), Changes(program.names)
        observer = _Observer(run, result, interceptor, backward)
        compiling_for_torch(stack, interceptor.absent if interceptor else nullcontext)
        if interceptor:
            interceptor.hook(stack)
        outcome = run.step(program.fn, program.settings.mode, observer)
        if not outcome.exception:
            result.changes = changes.since(plan.default.current if plan and plan.default else lambda tensor: tensor)
    if outcome.exception:
        frames.tidy_traceback(outcome.exception)
    result.exception = None if isinstance(outcome.exception, _NoBackward) else outcome.exception
    result.returned, result.outputs, result.phase = outcome.output, outputs_in(outcome.output), outcome.phase
    return result


class _Observer(TransparentDispatchMode):
    """Sees only what undoing the run and repeating its draws need, and collects the gradients."""

    def __init__(self, run: Run, result: Rerun, interceptor: Interceptor | None, backward: bool) -> None:
        super().__init__(run.program.settings, run.kernels, run.undo)
        self._program, self._outcome = run.program, run.outcome
        self._result, self._interceptor, self._wants_backward = result, interceptor, backward
        self._set_aside: dict[int, tuple[torch.Tensor, torch.Tensor | None]] | None = None
        self._is_our_backward = False

    def observe(self, op: Op, args: Args, kwargs: Kwargs, tensors: list[torch.Tensor], caller: Caller) -> Any:
        observe = super().observe
        if op.kind == "op" and not self._result.leak and any(tensor.dtype in HALF_DTYPES for tensor in tensors):
            self._result.leak = op.name
        if self._interceptor and self._interceptor.watcher and op.kind != "view":
            self._interceptor.watcher.before_op(op, args, kwargs, tensors)
        if op.base == "_scaled_mm" and tensors[0].dtype is torch.float32:  # From within a tensor subclass.
            return scaled_mm_in_float32(*args, **kwargs)
        if is_random(op.overload):
            return self._result.draws.run(op, args, kwargs, lambda a, k: observe(op, a, k, tensors, caller))
        return observe(op, args, kwargs, tensors, caller)

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._is_our_backward = self._outcome.phase == "backward"
        if self._is_our_backward and not self._wants_backward:
            raise _NoBackward
        with self._interceptor or nullcontext(), self:
            yield

    @contextmanager
    def in_backward(self, steps: list[Any], seeds: Any, keeps_graph: bool) -> Iterator[None]:
        """What earlier steps left in `grad` is no part of this one's gradients."""
        is_outermost = self._set_aside is None  # Reentrant checkpoints start the engine again.
        aside = self._set_aside = {} if self._set_aside is None else self._set_aside
        with unobserved():
            for leaf in (step.variable for step in steps if isinstance(step, C._functions.AccumulateGrad)):
                if id(leaf) not in aside and self._name_of(leaf):
                    self.undo.keep(leaf)
                    aside[id(leaf)], leaf.grad = (leaf, leaf.grad), None
        try:
            with self._interceptor.in_backward() if self._interceptor else nullcontext():
                yield
        finally:
            if is_outermost:
                self._set_aside = None
                with unobserved():
                    for leaf, earlier in aside.values():
                        self._collect(leaf, earlier)

    def _name_of(self, leaf: torch.Tensor) -> str:
        default = self._interceptor.default if self._interceptor else None
        return self._program.names.of(default.original(leaf) if default else leaf)[0]

    def _collect(self, leaf: torch.Tensor, earlier: torch.Tensor | None) -> None:
        if (gradient := leaf.grad) is None:
            leaf.grad = earlier
            return
        name, scale = self._name_of(leaf), self._program.settings.loss_scale
        kept = gradient.detach() if gradient.is_complex() else at_least_float32(gradient.detach())
        if not self._is_our_backward:
            kept = kept.clone()  # The code may go on to clip or zero it.
            self._result.ran_own_backward = True
        elif scale != 1:
            kept = kept.div_(scale)
        gradients = self._result.gradients
        gradients[name] = gradients[name] + kept if name in gradients else kept
        if earlier is not None:
            leaf.grad = earlier + gradient
