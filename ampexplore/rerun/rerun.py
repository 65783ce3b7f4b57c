"""Runs a program again with no trace: as it is, or under a plan."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from ..analysis.coarseness import can_undo_float8
from ..errors import MemoryShortage, NoRoom
from ..model.graph import Phase
from ..model.recording import Recording
from ..recorder.eager.functions import APPLY_IS_NATIVE
from ..runtime.internals import frames
from ..runtime.internals.compat import HALF_DTYPES
from ..runtime.internals.control_flow import compiling_for_torch
from ..runtime.internals.dispatcher import unobserved
from ..runtime.internals.keys import Caller
from ..runtime.internals.ops import Args, Kwargs, Op, tensors_at
from ..runtime.internals.structures import map_tensors
from ..runtime.memory import garbage, host
from ..runtime.memory.room import shortage_in
from ..runtime.program.dispatch import TransparentDispatchMode
from ..runtime.program.interrupts import CleanUp
from ..runtime.program.outputs import outputs_in as outputs_in
from ..runtime.program.program import Program
from ..runtime.program.refusals import Part
from ..runtime.program.run import Run
from .changes import Change, Changes
from .concessions import Concessions, Parts
from .decisions import DecidingAlike, Decisions
from .device_bound import OnDevice, kernels_in
from .early_applies import rebind_early_applies
from .gradients import GradientCollector
from .intended import IntendedNonfinite
from .interceptor import Interceptor
from .plan import SitePlan
from .rng import RngReplay, is_random
from .saved import SavedOnHost
from .sizes import step_sizes
from .stand_ins import StandIns
from .upcast import scaled_mm_in_float32
from .watcher import Watcher
from .widening import AllInFloat32


@dataclass(slots=True)
class Rerun:
    """What one run gave. Where the device is short of room, its tensors are on the host.

    - `outputs`: the tensors and Python floats in what it `returned`, as tensors, by their place.
    - `gradients`: by the name of their parameter or input, as backward left them, in at least
      float32 and with the capture's loss scale divided out.
    - `changes`: by name, of each weight, buffer and state of an optimizer that it changed.
    - `phase`: where `exception` was raised. `ran_own_backward`: the code called backward itself.
    - `leak`: the first other operator that computed in half precision. A float32 run has one where no mode reaches.
    - `left_narrow`: the names of the kernels and modules that refuse float32, and so ran as captured.
    - `raised_in`, `questions`: what may have refused float32, if it raised. See `Concessions`.
    - `decisions`: the operands of its deciding ops, if they were kept.
    - `intended`: which outputs may hold inf or NaN on purpose.
    - `is_rerun`: False where the capture's own results stand in for a run.
    """

    outputs: dict[str, torch.Tensor] = field(default_factory=dict)
    gradients: dict[str, torch.Tensor] = field(default_factory=dict)
    exception: Exception | None = None
    phase: Phase = "forward"
    ran_own_backward: bool = False
    leak: str | None = None
    left_narrow: list[str] = field(default_factory=list)
    raised_in: list[Part] = field(default_factory=list)
    questions: list[Part] = field(default_factory=list)
    is_rerun: bool = False
    returned: Any = None
    changes: dict[str, Change] = field(default_factory=dict)
    decisions: Decisions | None = None
    intended: IntendedNonfinite = field(default_factory=IntendedNonfinite)
    draws: RngReplay = field(default_factory=lambda: RngReplay([]))

    def spoilt_outputs(self) -> list[str]:
        """The names of the outputs that hold inf or NaN by a fault."""
        return [name for name, output in self.outputs.items() if not self.intended.is_sound(name, output)]


class _NoBackward(Exception):
    """Ends a run of which only forward is wanted."""


def rerun(
    program: Program,
    recording: Recording,
    plan: SitePlan | None = None,
    watcher: Watcher | None = None,
    backward: bool = True,
    parts: Parts | None = None,
    decisions: Decisions | DecidingAlike | None = None,
) -> Rerun:
    """Run the program on the random numbers of its recording, and undo its effects.

    `backward=False` leaves out the backward pass that would be added after the user's code.
    Raises `NoRoom` if memory runs out, since such a run says nothing about the code.
    """
    garbage.collect_if_large()
    may_leave = step_sizes(recording).beyond_the_weights
    garbage.expect(may_leave)
    result = Rerun(is_rerun=True, intended=IntendedNonfinite.of(recording))
    result.draws = RngReplay(recording.stages["eager"].nodes)
    result.decisions = decisions if isinstance(decisions, Decisions) else None
    if plan and plan.concedes:
        parts = Concessions(program, recording, plan.default)
    with program.isolated() as isolation, torch.compiler.set_stance("force_eager"), CleanUp() as stack:
        run, default = Run(program, *isolation), plan.default if plan else None
        observer = _RerunObserver(run, result, backward, decisions)
        if plan:
            observer.follow(stack, recording, plan, watcher, parts)
        changes = Changes(stack, program.names, default.first_values if default else lambda tensor: tensor)
        compiling_for_torch(stack, observer.interceptor.absent if observer.interceptor else nullcontext)
        outcome = run.step(program.fn, program.settings.mode, observer)
        error, outcome.exception = outcome.exception, None
        if error:
            frames.tidy_traceback(error)
        if shortage := observer.shortage or shortage_in(error):
            error = outcome.output = None
            garbage.collect()  # The caller's next run needs the memory that this one's cycles hold.
            garbage.expect(may_leave)  # What this frame holds has outlived that collection.
            raise NoRoom(shortage)
        if not error:
            current = plan.current if plan else lambda tensor: tensor
            holder = observer.stand_ins.current if observer.stand_ins else lambda tensor: tensor
            result.changes = changes.since(current, holder if observer.collector.ran_own_backward else None)
        if watcher:
            watcher.note_outputs(outputs_in(outcome.output))
        if program.room.stores_on_host:
            with unobserved():
                outcome.output = map_tensors(host.stored, outcome.output)
    host.wait_for_copies()
    result.exception = None if isinstance(error, _NoBackward) else error
    result.returned, result.outputs, result.phase = outcome.output, outputs_in(outcome.output), outcome.phase
    result.gradients, result.ran_own_backward = observer.collector.gradients, observer.collector.ran_own_backward
    if isinstance(parts, Concessions):
        result.left_narrow, result.questions = list(parts.left_narrow), list(parts.questions)
        result.raised_in = parts.parts_that_raised(error) if error else []
    return result


class _RerunObserver(TransparentDispatchMode):
    """Sees only what undoing the run, repeating its draws and making room need, and collects the gradients.

    `shortage`: an op ran out of memory, which the code may have caught.
    """

    def __init__(self, run: Run, result: Rerun, backward: bool, decisions: Decisions | DecidingAlike | None) -> None:
        super().__init__(run.program.settings, run.kernels, run.undo)
        self._program, self._outcome = run.program, run.outcome
        self._result, self._wants_backward, self._decisions = result, backward, decisions
        self.collector = GradientCollector(run.program, run.undo, None)
        self.interceptor: Interceptor | None = None
        self.stand_ins: StandIns | None = None
        self.shortage: MemoryShortage | None = None
        self._saved: SavedOnHost | None = None
        self._concessions: Concessions | None = None
        self._is_our_backward = False

    def follow(
        self, stack: ExitStack, recording: Recording, plan: SitePlan, watcher: Watcher | None, parts: Parts | None
    ) -> None:
        """Have the run follow a plan, for as long as `stack` lasts."""
        room, on_device = self._program.room, None
        self._concessions = parts if isinstance(parts, Concessions) else None
        if plan.default:
            on_device = self._widen(stack, recording, plan, plan.default)
        if room.stores_on_host and not plan.changes_nothing:
            self._saved = SavedOnHost(self.undo, self.stand_ins, bool(kernels_in(recording)))
            self._saved.hook(stack)
        if watcher:
            watcher.prepare(recording, room, self.undo)
        self.interceptor = Interceptor(plan, watcher, parts, on_device)
        self.interceptor.hook(stack)
        if APPLY_IS_NATIVE and recording.evidence.functions:
            rebind_early_applies(stack)

    def _widen(self, stack: ExitStack, recording: Recording, plan: SitePlan, default: AllInFloat32) -> OnDevice | None:
        """Gives the calls that are bound to the device, if the run may compute on the host."""
        program, room = self._program, self._program.room
        if can_undo_float8(recording):
            default.undo_float8()
        self.stand_ins = StandIns(default, room.stores_on_host, self.undo.note_new)
        self.collector = GradientCollector(program, self.undo, self.stand_ins)
        default.begin(stack, self.stand_ins)
        wants_host = room.computes_on_host or default.dtype is torch.float64
        if not default.is_reference or not (wants_host or room.stores_on_host) or program.settings.device == "cpu":
            return None
        if wants_host:
            self.stand_ins.move_to_host(tensor for tensor, _ in program.names.named())
        on_device = OnDevice(recording, plan.locator)
        on_device.hook(stack)
        return on_device

    def observe(self, op: Op, args: Args, kwargs: Kwargs, tensors: list[torch.Tensor], caller: Caller) -> Any:
        try:
            return self._run(op, args, kwargs, tensors, caller)
        except (torch.OutOfMemoryError, NoRoom) as error:
            self.shortage = shortage_in(error)
            raise

    def _run(self, op: Op, args: Args, kwargs: Kwargs, tensors: list[torch.Tensor], caller: Caller) -> Any:
        observe = partial(super().observe, op)
        if op.kind == "op" and not self._result.leak and any(tensor.dtype in HALF_DTYPES for tensor in tensors):
            self._result.leak = None if self._concessions and self._concessions.is_apart else op.name
        if self.interceptor and self.interceptor.watcher and op.kind != "view":
            self.interceptor.watcher.before_op(op, args, kwargs, tensors)
        if self._saved and (op.writes or op.quiet_writes):
            for tensor in tensors_at(op.writes + op.quiet_writes, args, kwargs):
                self._saved.before_write(tensor)
                if self.stand_ins:
                    self.stand_ins.before_write(tensor)
        if op.base == "_scaled_mm" and tensors[0].dtype is torch.float32:  # From within a tensor subclass.
            return scaled_mm_in_float32(*args, **kwargs)
        if is_random(op.overload):
            if self.stand_ins and self.stand_ins.on_host and self._result.draws.is_redrawn(op, args, kwargs):
                reason = "the device is full, and the host cannot recompute this code's random numbers"
                raise NoRoom(MemoryShortage(reason, host_can_help=False))
            observe = partial(self._drawn, op, observe)
        if self._decisions:
            return self._decisions.run(op, args, kwargs, lambda a, k: observe(a, k, tensors, caller))
        return observe(args, kwargs, tensors, caller)

    def _drawn(
        self, op: Op, observe: Any, args: Args, kwargs: Kwargs, tensors: list[torch.Tensor], caller: Caller
    ) -> Any:
        return self._result.draws.run(op, args, kwargs, lambda a, k: observe(a, k, tensors, caller))

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._is_our_backward = self._outcome.phase == "backward"
        if self._is_our_backward and not self._wants_backward:
            raise _NoBackward
        with self._saved.active() if self._saved else nullcontext(), self.interceptor or nullcontext(), self:
            yield

    @contextmanager
    def in_backward(self, steps: list[Any], seeds: Any, keeps_graph: bool) -> Iterator[None]:
        default = self.interceptor.default if self.interceptor else None
        with (
            self.collector.around(steps, self._is_our_backward),
            default.around_backward(steps) if default else nullcontext(),
            self.interceptor.in_backward() if self.interceptor else nullcontext(),
        ):
            yield
