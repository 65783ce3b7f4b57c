"""The one monitor behind `ax.watch` and `run --watch`. It judges each fact of a step as that appears.

A bad fact makes its step a suspect. Facts may come within backward, which is no place to run a model, so suspects wait
for `settle`. The cause of a bad step is then looked for in the first of these ways that does no harm:

1. The step runs again at once, from what it started with.
2. The next steps are recorded as they run, since a fault usually comes again.
3. The step runs again after the loop has ended, if only the loop's going on stood in the way.

A step whose facts are all good never runs twice, but for the first few whose loss is exactly zero: code puts that in
the place of a loss that has overflowed. Gradients that overflow under a loss scale may be a scaler's search for its
scale, which is healthy. Such a step is excused, unless a replay without the scale fails too, the update is taken all
the same, or the scale does not fall. Only the first fault is reported.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from enum import Enum, auto
from typing import Any, Generic, NamedTuple

import torch

from ..model.recording import Recording, Settings
from ..runtime.internals import ranks
from ..runtime.internals.dispatcher import unobserved
from ..runtime.program.program import ONE_AT_A_TIME, Program
from . import sampling
from .finite_checks import GradientChecks, Spikes, all_finite, has_nan_or_overflow, number_in
from .observation import Observation, can_observe
from .optimizers import weights_of
from .overflows import Overflows
from .pause import pause
from .replaying import Ruling, examine
from .step import Fault, R, Suspect, Symptom, TrainingStep
from .stored import Spoilt
from .update_step import UpdateStep

_MOST_HUNCHES = 3  # A hinge loss is zero in many healthy steps.
_MOST_SEARCHED = 8  # Forward passes after a fault, in which it may come again.
_STEPS_IN_DOUBT = 2  # After so many overflows in a row that no replay could judge, the next ones are observed.


class Purpose(Enum):
    """Why a real step is being recorded."""

    SAMPLE = auto()  # Its forward gives the headroom, and any overflow that a later op hides.
    TAIL = auto()  # What follows the update of a sampled step may spoil a stored tensor.
    DOUBT = auto()  # Gradients overflow step after step, and no replay could tell whether the scale is to blame.
    SEARCH = auto()  # There is a fault, and no replay has shown its cause.


class _OpenObservation(NamedTuple):
    observation: Observation
    purpose: Purpose
    step: TrainingStep


class _Excused(NamedTuple):
    """A step that overflowed under a loss scale, and the `versions` that its weights had then."""

    suspect: Suspect
    versions: list[int]


class Monitor(Generic[R]):
    """A source of steps tells it their facts, and calls `settle` wherever a model may run.

    `capture` runs a program. `report` is given the first fault, and again whenever more is known of its cause.
    `counts_updates`: the steps are those of the optimizer, so that a scale which does not fall can be told.

    - `suspects`: the steps that have shown a bad fact since the last `settle`.
    - `fault`: the first step that went wrong. From then on, no step becomes a suspect.
    - `flawed`: the number and the recording of a finite step with a flaw that spoils every step a little.
    """

    def __init__(
        self,
        capture: Callable[[Program], R],
        report: Callable[[Fault[R]], None],
        sampler: sampling.Sampler,
        spike: float | None,
        counts_updates: bool,
    ) -> None:
        self.sampler = sampler
        self.overflows = Overflows()
        self.suspects: list[Suspect] = []
        self.fault: Fault[R] | None = None
        self.flawed: tuple[int, Recording] | None = None
        self._capture = capture
        self._report = report
        self._counts_updates = counts_updates
        self._spikes = Spikes(spike) if spike else None
        self._excused: _Excused | None = None  # Until the next step begins.
        self._put_off: Suspect | None = None  # It runs again in `finish`.
        self._passes_to_search = 0
        self._open: _OpenObservation | None = None
        self._tail: Recording | None = None  # Until the stored tensors have been checked.
        # Its sample showed a hidden overflow, or its loss hints at one. It waits for the step's other checks.
        self._pending_suspect: Suspect | None = None
        self._hunches_left = _MOST_HUNCHES

    @property
    def is_done(self) -> bool:
        """Whether there is a fault, and watching further steps would add nothing."""
        return self.fault is not None and not self._passes_to_search

    @property
    def has_put_off(self) -> bool:
        """Whether a replay waits for `finish`."""
        return self._put_off is not None

    def may_replay(self, step: TrainingStep) -> bool:
        """Whether the step may yet run again, so that its source must keep it."""
        excused = self._excused.suspect if self._excused else None
        waiting = [*self.suspects, excused, self._put_off]
        return any(suspect and suspect.step is step for suspect in (*waiting, self._pending_suspect))

    def begin_step(self) -> None:
        """Let go of the step that was excused, since it holds a batch."""
        self._excused = None

    # The facts of a step, in the order in which they appear.

    def check_output(self, step: TrainingStep, output: Any) -> None:
        """Suspect a step whose model has returned NaN or +inf."""
        if has_nan_or_overflow(output):
            self._suspect(Suspect(step, Symptom.OUTPUT))

    def check_loss(
        self,
        step: TrainingStep,
        losses: Iterable[torch.Tensor],
        series: int = 0,
        may_wait: bool = False,
        scale: float = 1.0,
    ) -> None:
        """Suspect a step whose losses add up to inf or NaN, or to a spike.

        A loss is compared with those of the same `series`, which tells the losses of one step apart. `scale` is that
        of any gradients which went into the loss, as they do into a penalty.
        """
        loss = sum(map(number_in, losses))
        self.sampler.note_loss(step.number, loss)
        if not math.isfinite(loss):
            self._suspect(Suspect(step, Symptom.LOSS, scale, may_wait=may_wait))
        elif self._spikes and (words := self._spikes.of("the loss", loss, series)):
            self._suspect(Suspect(step, Symptom.SPIKE, words=words))
        elif loss == 0 and self._hunches_left and not (self._pending_suspect or ranks.has_peers()):
            self._hunches_left -= 1
            self._pending_suspect = Suspect(step, Symptom.HIDDEN, is_hunch=True)

    def new_gradient_checks(self) -> GradientChecks:
        """What a source has listen to a backward pass, and then gives to `check_gradients`."""
        return GradientChecks(with_norm=self._spikes is not None)

    def check_gradients(
        self, step: TrainingStep, gradients: GradientChecks, scale: Callable[[], float], series: int = 0
    ) -> None:
        """Suspect a step whose backward pass has made inf or NaN, or a spike. `scale` reads the loss scale."""
        step.rewind.loses_gradients |= gradients.were_taken()
        size = gradients.size()
        if not math.isfinite(size):
            self._suspect(Suspect(step, Symptom.GRADIENT, scale()))
            return
        self.overflows.note_finite(step.number)
        if self._spikes and size and (words := self._spikes.of("the gradient norm", size / scale(), series)):
            self._suspect(Suspect(step, Symptom.SPIKE, words=words))

    def promote_pending_suspect(self) -> None:
        """Add the pending suspect, if any, to the `suspects`. Call it after the checks, whose symptoms say more."""
        suspect, self._pending_suspect = self._pending_suspect, None
        if suspect:
            self._suspect(suspect)

    def check_edited_gradients(self, step: TrainingStep, optimizer: Any, numbers: Iterable[torch.Tensor]) -> None:
        """Suspect a step whose loop has spoilt the gradients since backward, as clipping can.

        Call it just before the optimizer steps. `numbers` are the scalars that the loop has computed meanwhile.
        """
        if self.fault or self.may_replay(step) or ranks.has_peers():
            return
        with unobserved():
            tensors = [weight.grad for weight in weights_of(optimizer)]
        gradients = GradientChecks(with_norm=True)
        gradients.read(tensors)
        size = gradients.size()
        if size == 0 and not all_finite(numbers):
            suspect = Suspect(step, Symptom.HIDDEN, words="a value overflows, and makes every gradient zero")
        elif not math.isfinite(size) and not all_finite(tensors):
            suspect = Suspect(step, Symptom.GRADIENT, words="a gradient becomes inf or NaN after backward")
        else:
            return
        step.rewind.keep_update(optimizer)
        step.keeps_update = True
        self._suspect(suspect)

    def before_unguarded_update(self, step: TrainingStep) -> None:
        """Copy the weights of a step that was excused, as an optimizer is about to step with no scaler to stop it."""
        if excused := self._excused_in(step):
            excused.step.rewind.copy_weights()

    def copy_weights_of_suspects(self) -> None:
        """Call it when the weights are about to change before `settle` can be called."""
        for suspect in self.suspects:
            suspect.step.rewind.copy_weights()

    def check_update(self, step: TrainingStep, optimizer: Any, settings: Settings) -> None:
        """If the update has left inf or NaN in a weight, suspect what is to blame for that."""
        with unobserved():
            weights = weights_of(optimizer) if isinstance(optimizer, torch.optim.Optimizer) else step.rewind.weights()
            if self.fault or all_finite(weight for weight in weights if weight.requires_grad):
                return
            gradients = [weight.grad for weight in weights if weight.grad is not None]
            if excused := self._excused_in(step):
                self._suspect(replace(excused, scale=1.0))  # Its overflow has done harm, so the scale is no excuse.
            elif ranks.has_peers() and not (gradients and all_finite(gradients)):
                self._suspect(Suspect(step, Symptom.RECEIVED))  # This rank's own were finite before the reduction.
            else:
                self._suspect(Suspect(UpdateStep(step, optimizer, settings), Symptom.UPDATE))

    def note_exception(self, step: TrainingStep) -> None:
        """Suspect a step within which the script has raised."""
        self._suspect(Suspect(step, Symptom.EXCEPTION))

    def note_fault_elsewhere(self, step: TrainingStep) -> None:
        """Suspect a step in which another rank has found a fault."""
        self._suspect(Suspect(step, Symptom.RECEIVED))

    def _suspect(self, suspect: Suspect) -> None:
        """Keep a suspect for `settle`. A step's first symptom is the one that counts."""
        if self.fault is None and all(other.step is not suspect.step for other in self.suspects):
            self.suspects.append(suspect)

    def _excused_in(self, step: TrainingStep) -> Suspect | None:
        """The overflow that was excused in this step, or in another micro-batch of it."""
        if self._excused and self._excused.suspect.step.number == step.number:
            return self._excused.suspect
        return None

    # Faults that no replay would show, and that are reported at once.

    def note_stale_gradients(self, step: TrainingStep) -> None:
        """Report that a step began with the inf or NaN of a skipped one in its gradients."""
        advice = "Call zero_grad() also in a step whose update is skipped."
        self._report_at_once(Fault(step.number, Symptom.STALE, Symptom.STALE.value, notes=[advice]))

    def note_stored(self, number: int, spoilt: Spoilt | None, last_finite: int) -> None:
        """Report the stored tensor that is `spoilt` at the end of this step, if any is."""
        tail, self._tail = self._tail, None
        if not spoilt:
            return
        fault: Fault[R] = Fault(number, Symptom.STORED, f"{spoilt.name} holds inf or NaN")
        if tail and sampling.shows_origin(tail):
            fault.observed = tail
            fault.notes = ["This is a recording of what follows its update."]
        elif spoilt.site:
            fault.notes = [f"It was finite until {spoilt.site.file}:{spoilt.site.line} wrote it, after the update."]
        else:
            fault.is_dated = last_finite + 1 == number
            since = f"after step {last_finite:,}" if last_finite else "at the start"
            fault.doubt = f"It was finite {since}. The line that has spoilt it since was not recorded."
        self._report_at_once(fault)

    def _report_at_once(self, fault: Fault[R]) -> None:
        if self.fault is None and not self.suspects:
            self.fault = fault
            self._report(fault)

    # From suspects to a fault.

    def settle(self, has_ended: bool = False) -> None:
        """Examine the suspects, and report a fault if one is left. Call it only where a model may run.

        `has_ended`: the loop will not go on, so a replay can do it no harm.
        """
        if not self.suspects or ONE_AT_A_TIME.locked():
            return
        suspects, self.suspects = self.suspects, []
        with pause(others_wait=not has_ended):
            faults = [fault for suspect in suspects if (fault := self._fault_of(suspect, has_ended))]
            if not faults:
                return
            self.fault = max(faults, key=lambda fault: fault.is_explained)  # Several calls can share a backward pass.
            is_worth_searching = not self.fault.is_explained and self.fault.symptom.may_come_again
            self._passes_to_search = _MOST_SEARCHED if is_worth_searching and not has_ended else 0
        self._report(self.fault)

    def finish(self) -> None:
        """Make the replays that have waited. The loop has ended, or its owner wants the verdict now."""
        self.end_observation()
        self.promote_pending_suspect()
        self._passes_to_search = 0
        if self._put_off and not self.suspects:
            self.suspects = [self._put_off]
            self._put_off = None
        if self._excused and self.overflows.in_doubt and not (self.fault or self.suspects):
            # No later step will tell whether these overflows end. The last can run again if its weights are unchanged.
            last, versions = self._excused
            if last.step.rewind.versions() == versions:
                self.suspects.append(last)
        self.settle(has_ended=True)

    def _fault_of(self, suspect: Suspect, has_ended: bool) -> Fault[R] | None:
        """Examine a suspect, and act on the ruling. None if it was no fault, or cannot be told yet."""
        examined = examine(suspect, self._capture, has_ended)
        match examined.ruling:
            case Ruling.FAULT:
                return examined.fault
            case Ruling.PUT_OFF:
                suspect.step.rewind.copy_weights()
                self._put_off = self._put_off or suspect
                return examined.fault
            case Ruling.FINITE_UNSCALED:
                return self._excuse(suspect, examined.fault, is_cleared=True)
            case Ruling.UNTRIED_OVERFLOW:
                return self._excuse(suspect, examined.fault, is_cleared=False)
            case Ruling.AWAITS_ROOM:
                self.suspects.append(replace(suspect, may_wait=False))
                return None
            case Ruling.NOT_OF_THE_STEP:
                return None

    def _excuse(self, suspect: Suspect, fault: Fault[R], is_cleared: bool) -> Fault[R] | None:
        """Count an overflow as a scaler's search. It is a fault all the same once the scale has stopped falling."""
        self.overflows.excuse(suspect.step.number, suspect.scale, is_cleared)
        self._excused = _Excused(suspect, suspect.step.rewind.versions())
        if not (self._counts_updates and self.overflows.is_stuck()):
            return None
        fault.words = (
            f"the gradients have overflowed for several steps, and the loss scale stays at {suspect.scale:,.0f}"
        )
        fault.doubt = fault.doubt or "Without the scale they are finite, so lower it, or let a scaler find it."
        return fault

    # Recordings of real steps, made as they run.

    @property
    def observes(self) -> Purpose | None:
        """Why the running step is being recorded, or None if it is not."""
        return self._open.purpose if self._open else None

    def observe_forward(self, step: TrainingStep, count: int, settings: Callable[[], Settings]) -> bool:
        """Begin to record a step that is about to call a model, if there is a reason to. True if that has begun.

        `count` numbers the steps from 1, as the sampler does.
        """
        if self._open or self.is_done:
            return False
        if self.fault:
            self._passes_to_search -= 1
            return self._observe(step, Purpose.SEARCH, settings)
        if self.overflows.in_doubt >= _STEPS_IN_DOUBT and not self.sampler.met_compiled_code:
            return self._observe(step, Purpose.DOUBT, settings)
        return self.sampler.picks(count) and self._observe(step, Purpose.SAMPLE, settings)

    def observe_tail(self, step: TrainingStep, settings: Callable[[], Settings]) -> bool:
        """Begin to record what follows the update, if the step is a sample. True if that has begun."""
        if self.fault or self.flawed or self._open or not self.sampler.was_picked(step.number):
            return False
        return self._observe(step, Purpose.TAIL, settings)

    def _observe(self, step: TrainingStep, purpose: Purpose, settings: Callable[[], Settings]) -> bool:
        if can_observe():
            self._open = _OpenObservation(Observation(settings()), purpose, step)
        return self._open is not None

    def end_observation(self) -> None:
        """End the recording, if one is open, and use it for its purpose."""
        if self._open is None:
            return
        observation, purpose, step = self._open
        self._open = None
        observation.close()
        self.sampler.met_compiled_code |= observation.met_compiled_code
        recording = observation.recording
        if "eager" not in recording.stages:  # Recording has failed.
            return
        if purpose in (Purpose.DOUBT, Purpose.SEARCH):
            self._report_if_origin(step, recording)
            return
        if purpose is Purpose.TAIL:
            self._tail = recording
        else:
            self.sampler.add(recording, step.number)
            if sampling.hides_an_overflow(recording):
                self._pending_suspect = Suspect(step, Symptom.HIDDEN)
        if self.flawed is None and sampling.lasting_flaw(recording):
            self.flawed = step.number, recording

    def _report_if_origin(self, step: TrainingStep, recording: Recording) -> None:
        """If inf or NaN is born in this recording of a later step, report that as the cause, and end the search."""
        if not sampling.shows_origin(recording, but_for_overflows=self.fault is None):
            return
        first_in_doubt = step.number - self.overflows.in_doubt
        fault = self.fault or Fault(first_in_doubt, Symptom.GRADIENT, Symptom.GRADIENT.value)
        fault.doubt = fault.doubt or f"The step cannot run again: {step.obstacle() or step.rewind.harm_to_loop()}."
        fault.notes = [f"{fault.doubt} So this is a recording from step {step.number:,}, where the fault comes again."]
        fault.observed = recording
        fault.run = None
        self.fault = fault
        self.suspects.clear()
        self._passes_to_search = 0
        self._put_off = None
        self._report(fault)
