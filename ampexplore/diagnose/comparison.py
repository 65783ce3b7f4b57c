"""Runs a program under plans beside its float32 run, which diagnosis, measurement and repair share."""

import math
from collections.abc import Callable, Iterable
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from ..analysis import checks
from ..analysis.coarseness import judged_as
from ..errors import DoesNotRepeat, NoRoom
from ..model.accuracy import CallSite
from ..model.finding import Trial
from ..model.recording import Recording
from ..model.repair import Errors
from ..model.thresholds import THRESHOLDS
from ..recorder.eager.repetition import gives_captured_outputs, other_output, record_again
from ..rerun.loss_scale import with_scale, with_seeds_times
from ..rerun.plan import Plan
from ..rerun.rerun import Rerun, rerun
from ..rerun.sites import Locator
from ..rerun.widening import AllInFloat32
from ..runtime.emulation import fused_dropout
from ..runtime.internals.storage import is_dense
from ..runtime.memory import host
from ..runtime.program.program import Program
from ..runtime.stats.distance import Distance, distance, plain, total_norm
from .judge import errors_of, fault_of, trial_of
from .refusals import look_for_refusals

_MOST_KEPT_BYTES = 2**30
_MODEST_SCALE = 64.0
_NUDGE = 1.001  # A factor on the loss that changes every rounding in backward, and a true gradient by next to nothing.
_LEAST_CHANGE_OF_NOISE = 0.05


class Comparison:
    """`announce` is told of each run before it starts, and may raise to end a search."""

    def __init__(self, program: Program, recording: Recording, announce: Callable[[str], None]) -> None:
        self.program, self.recording, self.announce = program, recording, announce
        self.locator = Locator(program)
        self.grad_tolerance: float | None = None  # The user's.
        self.has_only_noise: bool | None = None  # None until a run's gradients have been far from float32's.
        self._nudged: dict[str, Distance] | None = None

    def run(self, doing: str, plan: Plan | None = None, program: Program | None = None, **options: Any) -> Rerun:
        """Raises `StartOver` if the code refused float32, and a way past that has been found."""
        self.announce(doing)
        program = program or self.program
        run = rerun(program, self.recording, plan, **options)
        if plan and plan.default and plan.default.dtype is torch.float32 and not program.refusals.are_known:
            look_for_refusals(program, self.recording, run)
        return run

    def plan(self, float32_sites: Iterable[CallSite] = (), default: AllInFloat32 | None = None) -> Plan:
        return Plan(self.locator, float32_sites, default)

    @cached_property
    def mixed(self) -> Rerun:
        return self.run("running in mixed precision")

    @cached_property
    def reference(self) -> Rerun:
        """State in Python can change with no sign in the weights, so a kept run needs the same mixed run as then."""
        if (kept := self.program.history.float32_run) and kept[0] == _digest(self.mixed):
            run, devices = kept[1:]
            return replace(run) if self.program.room.stores_on_host else _brought_back(run, devices)
        return self.run("running in float32", self.plan(default=AllInFloat32()))

    def errors_of(self, run: Rerun) -> Errors:
        errors = errors_of(run, self.reference)
        if self.is_only_noise(run, self.reference, errors.grad_error):
            return errors._replace(grad_error=None, vanished=False)
        return errors

    def is_only_noise(self, run: Rerun, reference: Rerun, grad_error: float | None) -> bool:
        """Whether float32 has no gradient to compare those of `run` with, as under the sum of a softmax.

        An inf or NaN is a fault all the same.
        """
        if self.has_only_noise is not None:
            return self.has_only_noise and not fault_of(run)
        is_far = (grad_error or 0) > (self.grad_tolerance or THRESHOLDS[judged_as(self.recording)].grad_tolerance)
        if not is_far or fault_of(run) or fault_of(reference):
            return False
        self.has_only_noise = not total_norm(reference.gradients) or self._is_noise_as_a_whole(reference)
        return self.has_only_noise

    def _is_noise_as_a_whole(self, reference: Rerun) -> bool:
        total = Distance()
        for change in self._changes_by_nudge(reference).values():
            total += change
        return _is_noise(total)

    def noise_in(self, reference: Rerun) -> set[str]:
        """Below the sum of a normalised output, gradients are noise. Below a tiny factor, they are small but true."""
        return {name for name, change in self._changes_by_nudge(reference).items() if _is_noise(change)}

    def _changes_by_nudge(self, reference: Rerun) -> dict[str, Distance]:
        if self._nudged is None:
            program = with_seeds_times(self.program, _NUDGE)
            nudged = self.run("telling small gradients from noise", self.plan(default=AllInFloat32()), program)
            wanted = reference.gradients
            self._nudged = {name: distance(t, wanted[name]) for name, t in nudged.gradients.items() if name in wanted}
        return self._nudged

    def check_repeats(self, reference: Rerun, mixed: Rerun) -> None:
        """Raise `DoesNotRepeat` unless both are runs of the captured step. Call it before concluding from them.

        It costs no run if `mixed` is a rerun that has the capture's outputs and is close to float32. If `mixed` lacks
        the capture's fused dropout, that costs one forward.
        """
        recording, program = self.recording, self.program
        dtype, trial = judged_as(recording), trial_of(mixed, reference)
        is_healthy = checks.is_healthy(trial, dtype) and not reference.exception
        if mixed.is_rerun and is_healthy and gives_captured_outputs(program, self._with_all_dropout(mixed).outputs):
            return
        error = trial.output_error or 0.0
        noise = max(THRESHOLDS[dtype].harmless, error / 2 if error < math.inf else 0.0)
        self.announce("checking that the step repeats")
        record_again(program, recording, noise=noise)
        # What changes only every few calls, as gradient accumulation does, may have struck one of the two alone.
        if mixed.exception and not recording.stages["eager"].failure:
            raise DoesNotRepeat(f"Run again, the code raises {type(mixed.exception).__name__}.")
        is_comparable = not (recording.fused_dropout or recording.stages["eager"].failure)
        if is_comparable and (name := other_output(program, mixed.outputs, noise)):
            raise DoesNotRepeat(f"In one of two further runs, `{name}` differs from the capture's.")
        if trial.sound and (_is_far(trial, dtype) or reference.exception):
            second = self.run("checking that the float32 run repeats", self.plan(default=AllInFloat32()))
            has_other_ending = (fault_of(second) is None) != (fault_of(reference) is None)
            if has_other_ending or _differ_as_much(trial_of(second, reference), trial, dtype):
                raise DoesNotRepeat("Two runs in float32 differ from each other.")

    def _with_all_dropout(self, mixed: Rerun) -> Rerun:
        if not self.recording.fused_dropout:
            return mixed
        as_captured = replace(self.program, region=nullcontext)
        return self.run("checking that the step repeats", program=as_captured, backward=False)

    def keep(self, reference: Rerun, mixed: Rerun) -> None:
        """Keep the float32 run on the host, for as long as the program lives."""
        tensors = [*reference.outputs.values(), *reference.gradients.values()]
        fits = all(map(is_dense, tensors)) and sum(tensor.nbytes for tensor in tensors) <= _MOST_KEPT_BYTES
        if fits and not reference.exception and (digest := _digest(mixed)):
            with suppress(NoRoom):
                self.program.history.float32_run = digest, on_host(reference), [tensor.device for tensor in tensors]


def with_fair_scale(program: Program, recording: Recording) -> Program:
    """The program as it is compared with its float32 run, without what would count as error and is none.

    A made-up loss is a mean, whose gradients would underflow float16 through no fault of the user's. Where
    forward has overflowed, a scaler's scale may be one that it would soon give up, under which no fix looks like one.
    """
    settings = program.settings
    if recording.fused_dropout:
        program = replace(program, region=fused_dropout.switched_off)
    skipped = [step.scale for step in recording.scaler_steps if step.skipped]
    spoilt = (recording.by_id[node_id] for node_id, kind in recording.evidence.specials.items() if kind != "-inf")
    if skipped and skipped[0] > _MODEST_SCALE and any(node.call.phase == "forward" for node in spoilt):
        program = with_scale(program, _MODEST_SCALE)
    if not recording.made_up_loss or settings.loss_scale != 1:
        return program
    read = (value for node in recording.stages["eager"].nodes for value in node.inputs)
    count = next((value.numel for value in read if value.role == "gradient"), None) or 1
    return replace(program, settings=replace(settings, loss_scale=2.0 ** int(0.75 * math.log2(count))))


def _is_noise(change: Distance) -> bool:
    return change.relative > _LEAST_CHANGE_OF_NOISE and math.isfinite(change.difference)


def _is_far(trial: Trial, dtype: str) -> bool:
    """Whether its distance from float32 is enough for an alarm or a repair."""
    bounds = THRESHOLDS[dtype]
    return (trial.output_error or 0) > bounds.tolerance or (trial.grad_error or 0) > bounds.grad_tolerance


def _differ_as_much(twin: Trial, mixed: Trial, dtype: str) -> bool:
    """Whether a second float32 run is so far from the first that this could account for the mixed run's error."""
    pairs = (twin.output_error, mixed.output_error), (twin.grad_error, mixed.grad_error)
    harmless = THRESHOLDS[dtype].harmless
    return any(apart and error and apart > harmless and apart >= error / 4 for apart, error in pairs)


def _digest(run: Rerun) -> object:
    """None for a run that ends in NaN or raises, as it may look the same whatever has changed."""
    if fault_of(run):
        return None
    outputs = (plain(tensor).cpu().double().numpy().tobytes() for tensor in run.outputs.values())
    return tuple(map(hash, outputs)), f"{total_norm(run.gradients):.4g}"  # Backward need not repeat bit for bit.


def on_host(run: Rerun) -> Rerun:
    """An output may be a buffer that the user's code writes later. The gradients are ours, and are only read."""
    outputs = {name: tensor.clone() if tensor.is_cpu else host.stored(tensor) for name, tensor in run.outputs.items()}
    gradients = {name: host.stored(tensor) for name, tensor in run.gradients.items()}
    host.wait_for_copies()
    return replace(run, outputs=outputs, gradients=gradients, returned=None)


def _brought_back(run: Rerun, devices: list[torch.device]) -> Rerun:
    """`devices` has that of each output, and then of each gradient."""
    places = iter(devices)

    def moved(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        pairs = zip(tensors.items(), places, strict=False)
        return {name: host.moved(tensor, device) for (name, tensor), device in pairs}

    return replace(run, outputs=moved(run.outputs), gradients=moved(run.gradients))
