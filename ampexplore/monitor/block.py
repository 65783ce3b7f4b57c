"""Records a block of the user's own, whose effects stand."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from types import FrameType
from typing import Any

import torch

from ..analysis import links
from ..analysis.scale_by_hand import scale_of_skipped_step
from ..model.graph import Stage
from ..model.recording import Recording, Settings
from ..recorder import stages
from ..recorder.eager.functions import APPLY_IS_NATIVE
from ..recorder.eager.observer import EagerObserver
from ..rerun.early_applies import rebind_early_applies
from ..runtime.autocast.kernels import AutocastKernels
from ..runtime.emulation import emulated_devices
from ..runtime.internals import frames, ranks
from ..runtime.program.global_state import GlobalState, autocast_nesting, autocast_states, set_autocast_states
from ..runtime.program.names import Names
from ..runtime.program.outputs import outputs_in, sample_of
from ..runtime.program.program import Program, only_capture
from ..runtime.program.run import Run
from ..runtime.program.undo import NoUndo
from .open_ends import leave_forked_workers_alone, may_end_in_inference_mode
from .playback import program_of
from .rewind import Rewind
from .tape import Tape
from .taper import Taper


class Replay:
    """What `observed` keeps of a block so that it can run again: a `program`, or else the `problem`.

    `is_of_one_rank`: the program leaves out what the other ranks did. `may_gather`: they record this block too.
    """

    taper: Taper
    tape: Tape
    program: Program | None = None
    problem = ""
    is_of_one_rank = False
    may_gather = True


@contextmanager
def observed(recording: Recording, replay: Replay | None = None, is_sample: bool = False) -> Iterator[None]:
    """A sample gives the same bits as the steps around it, also under imitated rules."""
    settings = recording.settings
    home = _users_frame()
    names = Names(_nothing, (), {})
    program = Program(_nothing, (), {}, names, settings, None, frames.caller_site(), GlobalState(settings.device))
    recording.site = program.site
    leave_forked_workers_alone()
    with only_capture(), may_end_in_inference_mode():
        run = Run(program, NoUndo(), AutocastKernels(settings))
        observer = EagerObserver(run, recording)
        if is_sample:
            observer.keep_kernels()
        try:
            with ExitStack() as stack:
                _install_kernels(stack, run)
                observer.hook(stack)
                run.watch_engine(stack, observer)
                stack.enter_context(observer.watching())
                if replay:
                    _tape(stack, replay, settings.device)
                yield
        except Exception as error:
            run.outcome.exception = error
            if refusal := frames.lacking_in_torch("record()", error):
                raise refusal from error
            raise
        except BaseException as stop:
            run.outcome.notes.append(f"The block was cut short by {type(stop).__name__}.")
            raise
        finally:
            program.names.reachable += _variables(home)
            run.outcome.output = replay.tape.results(recorded=True) if replay else None
            stage = observer.stage(run.outcome)
            recording.settings = _as_it_ran(recording, stage)
            links.link_recomputation(stage)
            stages.add(stage, recording)
            if replay:
                _keep(replay, program, recording, run.outcome.exception is None)


def _tape(stack: ExitStack, replay: Replay, device: str) -> None:
    replay.taper, replay.tape = Taper(stack), Tape(device, True, Rewind(lasts=True))
    if APPLY_IS_NATIVE:
        rebind_early_applies(stack)
    replay.tape.rewind.may_gather = replay.may_gather
    replay.taper.begin(replay.tape)
    stack.callback(replay.taper.end)


def _keep(replay: Replay, program: Program, recording: Recording, has_ended_well: bool) -> None:
    tape, settings, names = replay.tape, replace(recording.settings, loss_scale=1.0), program.names
    try:
        if has_ended_well and not tape.problem:  # Otherwise the other ranks may be elsewhere.
            tape.rewind.gather()
    except RuntimeError as refusal:
        tape.problem = str(refusal)
    if tape.rewind.is_sharded() and replay.may_gather and not tape.rewind.unsharded:
        tape.problem = tape.problem or "the model is sharded, and the step ended before its weights were gathered"
    replay.problem = tape.problem or tape.rewind.obstacle() or ("" if tape.entries else "it made no call")
    if replay.problem:
        return
    replay.is_of_one_rank = ranks.has_peers()
    if replay.is_of_one_rank:
        names = Names(None, (), {})
        names.reachable += [pair for pair in program.names.reachable if isinstance(pair[1], torch.nn.Module)]
    taped = program_of(tape, names, settings, program.site, with_update=not replay.is_of_one_rank)
    results = tape.results(recorded=True) if has_ended_well else {}  # A replay that raises returns nothing.
    replay.program = replace(taped, output_sample=sample_of(outputs_in(results)))


def _users_frame() -> FrameType | None:
    return next((f for f in frames.outward(sys._getframe()) if frames.owner(f.f_code.co_filename) == "user"), None)


def modules_here() -> Names:
    """The modules that have names at the user's line."""
    names = Names(None, (), {})
    names.reachable += [pair for pair in _variables(_users_frame()) if isinstance(pair[1], torch.nn.Module)]
    return names


def _nothing() -> None:
    """A block has no callable to run again."""


def _install_kernels(stack: ExitStack, run: Run) -> None:
    settings = run.program.settings
    if settings.imitated and settings.rules not in emulated_devices:
        stack.enter_context(_regions_carried_over(settings.rules))
    stack.enter_context(run.kernels.installed())
    if settings.device != "cpu":  # The block may leave the accelerator idle.
        on_cpu = AutocastKernels(replace(settings, device="cpu", rules="cpu"))
        on_cpu.running = run.kernels.running
        stack.enter_context(on_cpu.installed())


@contextmanager
def _regions_carried_over(rules: str) -> Iterator[None]:
    """The imitation ties two devices' regions together. The block may begin within a region, and may outlast it."""
    depth = autocast_nesting()
    before = autocast_states(["cpu", rules])
    if before["cpu"].enabled:
        set_autocast_states({rules: before["cpu"]})
    try:
        yield
    finally:
        if autocast_nesting() != depth:  # A region has set the state since, and only the real device's counts.
            before = {rules: before[rules]}
        set_autocast_states(before)


def _variables(frame: FrameType | None) -> list[tuple[str, Any]]:
    """The modules, tensors and batches that have names where the block stands."""
    variables = {**frame.f_globals, **frame.f_locals} if frame else {}
    return [
        (name, thing)
        for name, thing in variables.items()
        if isinstance(name, str) and not name.startswith("_") and name not in ("In", "Out")
        if isinstance(thing, (torch.nn.Module, torch.Tensor)) or _is_batch(thing)
    ]


def _is_batch(thing: Any) -> bool:
    items = thing.values() if isinstance(thing, dict) else thing if isinstance(thing, (list, tuple)) else ()
    return 0 < len(items) <= 32 and any(isinstance(item, torch.Tensor) for item in items)


def _as_it_ran(recording: Recording, stage: Stage) -> Settings:
    settings = recording.settings
    if settings.device != "cpu" and not any((node.device or "").startswith(settings.device) for node in stage.nodes):
        settings = replace(settings, device="cpu", rules="cpu")
    backward = [node for node in stage.nodes if node.call.phase == "backward"]
    return replace(
        settings,
        mode="train" if backward else "no_grad",
        backward_in_autocast=bool(backward) and all(node.autocast for node in backward),
        loss_scale=recording.scaler_steps[0].scale if recording.scaler_steps else scale_of_skipped_step(stage.nodes),
    )
