"""Does an analysis in the memory that there is: on the device if it has room, and else with the host's help."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import TracebackType
from typing import Any, NamedTuple, TypeVar

import torch

from ..analysis.checks.errors import is_out_of_memory
from ..errors import MemoryShortage, NoRoom
from ..model.recording import Recording
from ..recorder import stages
from ..rerun.sizes import step_sizes
from ..runtime.internals.structures import all_tensors, map_tensors
from ..runtime.memory import garbage, host
from ..runtime.memory.parking import park
from ..runtime.memory.room import Level, free_bytes, short_of_room, shortage_in
from ..runtime.program.interrupts import CleanUp
from ..runtime.program.program import Program
from ..runtime.program.run import Outcome
from .refusals import StartOver

T = TypeVar("T")


class CapturedBatch(NamedTuple):
    """A capture of the code on one batch, and what it returned or raised. `idle` has tensors that no run reads."""

    program: Program
    recording: Recording
    output: Any
    exception: Exception | None
    idle: Any


def fitted(work: Callable[[], T], steps: Sequence[CapturedBatch]) -> T:
    """Do `work`, which runs these steps again. Whenever the device runs out of memory, begin anew with less of it.

    It also begins anew once a part of the code has been found to refuse float32. Raises `NoRoom` if nothing fits.
    """
    if any(is_out_of_memory(step.recording.stages["eager"].failure) for step in steps):
        raise NoRoom(MemoryShortage("the captured step itself ran out of it", host_can_help=False))
    level = _first_level(steps)
    while True:
        try:
            with _at_level(level, steps):
                return _without_traceback(work)
        except StartOver:
            continue
        except NoRoom as no_room:
            if level >= _last_level(steps) or not no_room.shortage.host_can_help:
                raise
        level = Level(level + 1)


def _without_traceback(work: Callable[[], T]) -> T:
    """Do `work`, and raise a fresh `NoRoom` if memory runs out.

    The frames of the first exception hold the very tensors that must go before anything can come back to the device.
    """
    try:
        return work()
    except (RuntimeError, MemoryError) as error:
        shortage = shortage_in(error)
        if shortage is None:
            raise
    garbage.collect()
    raise NoRoom(shortage)


def _first_level(steps: Sequence[CapturedBatch]) -> Level:
    """The level at which to begin, so that an attempt which cannot fit is spared."""
    for step in steps:
        if step.program.room.was_tight_for_capture:
            return Level.TIGHT
        if step.program.settings.device != "cpu" and not step.program.settings.fake:
            free = free_bytes(_device_of(step.recording))
            if free is not None and free < step_sizes(step.recording).beyond_the_weights:
                return Level.TIGHT
    return Level.AMPLE


def _last_level(steps: Sequence[CapturedBatch]) -> Level:
    return Level.FULL if any(step.program.settings.device != "cpu" for step in steps) else Level.AMPLE


@contextmanager
def _at_level(level: Level, steps: Sequence[CapturedBatch]) -> Iterator[None]:
    on_device = [step for step in steps if step.program.settings.device != "cpu"]
    with CleanUp() as stack:
        stack.callback(garbage.collect_if_large)
        if on_device:
            stack.enter_context(host.bounded())
        for step in on_device if level > Level.AMPLE else ():
            sizes = step_sizes(step.recording)
            stack.enter_context(short_of_room(step.program.room, sizes.step))
            _make_room(stack, step.program, level, step.idle)
            if level is Level.FULL:
                host.check_room(sizes.stored + sizes.beyond_the_weights)
        yield


def captured_tightly(program: Program, recording: Recording, idle: Any) -> tuple[Program, Outcome]:
    """Capture a step that has run out of memory once more, without what earlier steps have left on the device.

    `idle` is what other captures have returned. If that has had to make room, this one's output stays on the host.
    """
    garbage.collect()
    program.room.was_tight_for_capture = True
    with CleanUp() as stack:
        stack.enter_context(host.bounded())
        on_device = [tensor for _, tensor in all_tensors(idle) if not tensor.is_cpu]
        _make_room(stack, program, Level.TIGHT, idle)
        program, outcome = stages.add_eager(program, recording)
        if any(tensor.is_cpu for tensor in on_device) and not outcome.exception:
            outcome.output = map_tensors(torch.Tensor.cpu, outcome.output)
            recording.notes.append("The output is on the CPU, since those of other captures fill the device.")
        return program, outcome


def _make_room(stack: ExitStack, program: Program, level: Level, idle: Any) -> None:
    """Until `stack` closes, the program runs at this level, and the device is rid of what it does not read."""
    stack.callback(setattr, program.room, "level", program.room.level)
    program.room.level = level
    leftovers = program.leftovers()
    given = {id(tensor) for tensor, _ in program.names.named()}
    returned = [tensor for _, tensor in all_tensors(idle) if id(tensor) not in given]
    park(stack, [*leftovers.tensors, *returned], leftovers.gradients_of)
    stack.push(_drop_locals)


def _drop_locals(kind: Any, error: BaseException | None, trace: TracebackType | None) -> None:
    """Cycles, and after Ctrl-C the frames of the run, hold the memory that the parked tensors must come back to."""
    traceback.clear_frames(trace)
    garbage.collect()


def _device_of(recording: Recording) -> torch.device:
    kind = recording.settings.device
    devices = (node.device for node in recording.stages["eager"].nodes if node.device)
    return torch.device(next((device for device in devices if device.startswith(kind)), kind))
