"""The one monitor behind `ax.watch` and `run --watch`. It judges each fact of a step as that appears.

A finite step never runs twice, nor does a scaler's overflow where that might leave a trace. The cause of a bad step is
looked for in the first of these ways that does no harm:

1. The step runs again at once, from what it started with.
2. The next steps are recorded as they run, since a fault usually comes again.
3. The step runs again after the loop has ended, if only the loop's going on stood in the way.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from enum import Enum, auto
from typing import Any, Generic

import torch

from ..model.recording import Recording, Settings
from ..runtime.internals import ranks
from ..runtime.internals.dispatcher import unobserved
from ..runtime.memory.room import shortage_in
from ..runtime.program.program import ONE_AT_A_TIME, Program
from . import sampling, update_step
from .finite_checks import GradientChecks, Spikes, all_finite, has_nan_or_overflow, number_in
from .observation import Observation, can_observe
from .optimizers import weights_of
from .overflows import Overflows
from .pause import PutOff, pause
from .step import Fault, R, Suspect, Symptom, TrainingStep
from .stored import Spoilt

_MOST_OBSERVED = 8  # Forward passes after a fault, in which it may come again.
_STEPS_IN_DOUBT = 2  # After so many overflows in a row that no replay could judge, the next ones are observed.
_STAYS_FINITE = "Run again, the step stays finite. The cause may be in compiled or outside code."


class Purpose(Enum):
    """Why a real step is being recorded."""

    SAMPLE = auto()  # Forward is enough.
    TAIL = auto()
    DOUBT = auto()  # Gradients overflow step after step.
    SEARCH = auto()  # For the cause of the fault.


class _CannotReplay(Exception):
    """Its message says why."""


class Monitor(Generic[R]):
    """A source of steps tells it their facts, and calls `settle` wherever a model may run.

    `capture` runs a program. `report` is given the first fault, and again whenever more is known of its cause.
    `counts_updates`: the steps are those of the optimizer, so that a scale which does not fall can be told.

    - `flawed`: the number and the recording of a finite step with a fault that spoils every step a little.
    - `is_done`: there is a `fault`, and watching further steps would add nothing.
    """

    def __init__(
        self,
        capture: Callable[[Program], R],
        report: Callable[[Fault[R]], None],
        sampler: sampling.Sampler,
        spike: float | None,
        counts_updates: bool,
    ) -> None:
        self._capture, self._report, self._counts_updates = capture, report, counts_updates
        self.sampler, self.overflows = sampler, Overflows()
        self.fault: Fault[R] | None = None
        self.flawed: tuple[int, Recording] | None = None
        self.suspects: list[Suspect] = []
        self._spikes = Spikes(spike) if spike else None
        self._excused: Suspect | None = None
        self._excused_versions: list[int] = []
        self._tail: Recording | None = None
        self._put_off: Suspect | None = None
        self._passes_left = 0
        self._observation: tuple[Observation, Purpose, TrainingStep] | None = None
        self._hiding: TrainingStep | None = None

    @property
    def is_done(self) -> bool:
        return self.fault is not None and not self._passes_left

    @property
    def has_put_off(self) -> bool:
        return self._put_off is not None

    def holds(self, step: TrainingStep) -> bool:
        """Whether the step may yet run again."""
        suspects = [*self.suspects, self._excused, self._put_off]
        return step is self._hiding or any(suspect and suspect.step is step for suspect in suspects)

    # The facts of a step.

    def gradients(self) -> GradientChecks:
        return GradientChecks(with_norm=self._spikes is not None)

    def check_output(self, step: TrainingStep, output: Any) -> None:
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
        """A loss is compared with those of the same `series`, which tells the losses of one step apart.

        `scale` is that of any gradients which went into the loss, as they do into a penalty.
        """
        loss = sum(map(number_in, losses))
        self.sampler.note_loss(step.number, loss)
        if not math.isfinite(loss):
            self._suspect(Suspect(step, Symptom.LOSS, scale, may_wait=may_wait))
        elif self._spikes and (words := self._spikes.of("the loss", loss, series)):
            self._suspect(Suspect(step, Symptom.SPIKE, words=words))

    def check_gradients(
        self, step: TrainingStep, gradients: GradientChecks, scale: Callable[[], float], series: int = 0
    ) -> None:
        step.rewind.loses_gradients |= gradients.were_taken()
        size = gradients.size()
        if not math.isfinite(size):
            self._suspect(Suspect(step, Symptom.GRADIENT, scale()))
            return
        self.overflows.note_finite(step.number)
        if self._spikes and size and (words := self._spikes.of("the gradient norm", size / scale(), series)):
            self._suspect(Suspect(step, Symptom.SPIKE, words=words))

    def before_unguarded_update(self, step: TrainingStep) -> None:
        """An optimizer is about to step with no scaler to stop it, so an overflow that was excused may do harm."""
        if self._excused and self._excused.step.number == step.number:
            self._excused.step.rewind.make_last()

    def check_edited_gradients(self, step: TrainingStep, optimizer: Any, numbers: Iterable[torch.Tensor]) -> None:
        """The loop has changed the gradients since backward, with these numbers, and the optimizer is about to step."""
        if self.fault or self.holds(step) or ranks.has_peers():
            return
        with unobserved():
            tensors = [weight.grad for weight in weights_of(optimizer)]
        gradients = GradientChecks(with_norm=True)
        gradients.read(tensors)
        size = gradients.size()
        if size == 0 and not all_finite(numbers):
            suspect = Suspect(step, Symptom.HIDDEN, words="a value overflows, and makes every gradient zero")
        elif not (math.isfinite(size) or all_finite(tensors)):
            suspect = Suspect(step, Symptom.GRADIENT, words="a gradient becomes inf or NaN after backward")
        else:
            return
        step.rewind.keep_update(optimizer)
        step.keeps_update = True
        self._suspect(suspect)

    def note_stale_gradients(self, step: TrainingStep) -> None:
        advice = "Call zero_grad() also in a step whose update is skipped."
        self._establish(Fault(step.number, Symptom.STALE, Symptom.STALE.value, notes=[advice]))

    def note_stored(self, number: int, spoilt: Spoilt | None, last_finite: int) -> None:
        """At the end of this step, `spoilt` is the stored tensor that has gone bad, if any has."""
        tail, self._tail = self._tail, None
        if not spoilt:
            return
        fault: Fault[R] = Fault(number, Symptom.STORED, f"{spoilt.name} holds inf or NaN")
        if tail and sampling.shows_origin(tail):
            fault.observed, fault.notes = tail, ["This is a recording of what follows its update."]
        elif spoilt.site:
            fault.notes = [f"It was finite until {spoilt.site.file}:{spoilt.site.line} wrote it, after the update."]
        else:
            fault.is_dated = last_finite + 1 == number
            since = f"after step {last_finite:,}" if last_finite else "at the start"
            fault.doubt = f"It was finite {since}. The line that has spoilt it since was not recorded."
        self._establish(fault)

    def _establish(self, fault: Fault[R]) -> None:
        """A fault that no replay would show."""
        if self.fault is None and not self.suspects:
            self.fault = fault
            self._report(fault)

    def check_update(self, step: TrainingStep, optimizer: Any, settings: Settings) -> None:
        with unobserved():
            weights = weights_of(optimizer) if isinstance(optimizer, torch.optim.Optimizer) else step.rewind.weights()
            if self.fault or all_finite(weight for weight in weights if weight.requires_grad):
                return
            gradients = [weight.grad for weight in weights if weight.grad is not None]
            if self._excused and self._excused.step.number == step.number:
                self._suspect(replace(self._excused, scale=1.0))
            elif ranks.has_peers() and not (gradients and all_finite(gradients)):
                self._suspect(Suspect(step, Symptom.RECEIVED))
            else:
                self._suspect(Suspect(update_step.UpdateStep(step, optimizer, settings), Symptom.UPDATE))

    def note_exception(self, step: TrainingStep) -> None:
        self._suspect(Suspect(step, Symptom.EXCEPTION))

    def note_fault_elsewhere(self, step: TrainingStep) -> None:
        self._suspect(Suspect(step, Symptom.RECEIVED))

    def _suspect(self, suspect: Suspect) -> None:
        """This may be within backward, which is no place to run a model. The rest waits for `settle`."""
        if self.fault is None and all(other.step is not suspect.step for other in self.suspects):
            self.suspects.append(suspect)

    # Recordings of real steps.

    @property
    def observes(self) -> Purpose | None:
        return self._observation[1] if self._observation else None

    def observe_forward(self, step: TrainingStep, count: int, settings: Callable[[], Settings]) -> bool:
        """The step, which is so manyth, is about to call a model. True if a recording has begun."""
        if self._observation or self.is_done:
            return False
        if self.fault:
            self._passes_left -= 1
            return self._observe(step, Purpose.SEARCH, settings)
        if self.overflows.in_doubt >= _STEPS_IN_DOUBT and not self.sampler.met_compiled_code:
            return self._observe(step, Purpose.DOUBT, settings)
        return self.sampler.picks(count) and self._observe(step, Purpose.SAMPLE, settings)

    def observe_tail(self, step: TrainingStep, settings: Callable[[], Settings]) -> bool:
        is_wanted = self.sampler.was_picked(step.number) and not (self.fault or self.flawed or self._observation)
        return is_wanted and self._observe(step, Purpose.TAIL, settings)

    def _observe(self, step: TrainingStep, purpose: Purpose, settings: Callable[[], Settings]) -> bool:
        if can_observe():
            self._observation = Observation(settings()), purpose, step
        return self._observation is not None

    def end_observation(self) -> None:
        if self._observation is None:
            return
        (observation, purpose, step), self._observation = self._observation, None
        observation.close()
        recording = observation.recording
        self.sampler.met_compiled_code |= observation.met_compiled_code
        if "eager" not in recording.stages:
            return
        if purpose in (Purpose.DOUBT, Purpose.SEARCH):
            self._search(step, recording)
            return
        if purpose is Purpose.TAIL:
            self._tail = recording
        if purpose is Purpose.SAMPLE:
            self.sampler.add(recording, step.number)
            if sampling.hides_an_overflow(recording):
                self._hiding = step
        if self.flawed is None and sampling.lasting_flaw(recording):
            self.flawed = step.number, recording

    def check_hidden(self) -> None:
        """Call it when the other facts of a sampled pass are in, since any of them says more."""
        step, self._hiding = self._hiding, None
        if step:
            self._suspect(Suspect(step, Symptom.HIDDEN))

    def _search(self, step: TrainingStep, recording: Recording) -> None:
        if not sampling.shows_origin(recording, but_for_overflows=self.fault is None):
            return
        self.suspects.clear()
        fault = self.fault or Fault(step.number - self.overflows.in_doubt, Symptom.GRADIENT, Symptom.GRADIENT.value)
        fault.doubt = fault.doubt or f"The step cannot run again: {step.obstacle() or step.rewind.trace()}."
        fault.observed, fault.run = recording, None
        fault.notes = [f"{fault.doubt} So this is a recording from step {step.number:,}, where the fault comes again."]
        self.fault, self._passes_left, self._put_off = fault, 0, None
        self._report(fault)

    # Verdicts.

    def settle(self, has_ended: bool = False) -> None:
        """Examine the suspects. `has_ended`: the loop will not go on, so a replay can do it no harm."""
        if not self.suspects or ONE_AT_A_TIME.locked():
            return
        suspects, self.suspects = self.suspects, []
        with pause(others_wait=not has_ended):
            faults = [fault for suspect in suspects if (fault := self._examine(suspect, has_ended))]
            if not faults:
                return
            self.fault = max(faults, key=lambda fault: fault.is_explained)  # Several calls can share a backward pass.
            self._passes_left = _MOST_OBSERVED if _may_come_again(self.fault) and not has_ended else 0
        self._report(self.fault)

    def finish(self) -> None:
        """The loop has ended, or its owner wants the verdict now."""
        self.end_observation()
        self.check_hidden()
        self._passes_left = 0
        if self._put_off and not self.suspects:
            self.suspects, self._put_off = [self._put_off], None
        if (last := self._excused) and self.overflows.in_doubt and not (self.fault or self.suspects):
            # No later step will tell whether these overflows end.
            self.suspects += [last] * (last.step.rewind.versions() == self._excused_versions)
        self.settle(has_ended=True)

    def _examine(self, suspect: Suspect, has_ended: bool) -> Fault[R] | None:
        """None if it was no fault, or cannot be told yet."""
        step = suspect.step
        fault: Fault[R] = Fault(step.number, suspect.symptom, suspect.words or suspect.symptom.value)
        if suspect.symptom is Symptom.RECEIVED or _has_inherited(suspect):
            return Fault(step.number, Symptom.RECEIVED, Symptom.RECEIVED.value, doubt="That rank has the cause.")
        try:
            obstacle = step.obstacle()
            if suspect.may_be_probe and suspect.symptom is Symptom.LOSS:
                raise _CannotReplay("the loop takes the scale out of its gradients by itself")
            if obstacle and suspect.symptom.is_of_forward and step.can_run_forward():
                fault.notes.append(f"Only forward has run again, as {obstacle}.")
            elif obstacle:
                raise _CannotReplay(obstacle)
            find_trace = step.rewind.possible_trace if suspect.may_be_probe else step.rewind.trace
            if trace := not has_ended and find_trace():
                raise PutOff(trace)
            return self._replay(suspect, fault)
        except PutOff as delay:
            fault.doubt, may_run_later = (
                f"The step cannot run again while the loop goes on: {delay}.",
                not delay.for_good,
            )
        except Exception as error:  # Whatever goes wrong here, it must not end the training.
            fault.doubt, may_run_later = f"The step cannot run again: {str(error).rstrip('.')}.", False
        if suspect.may_be_probe:
            return self._excuse(suspect, fault, is_cleared=False)
        if may_run_later:
            step.rewind.make_last()
            self._put_off = self._put_off or suspect
        return fault

    def _replay(self, suspect: Suspect, fault: Fault[R]) -> Fault[R] | None:
        step, symptom = suspect.step, suspect.symptom
        scale = suspect.scale if suspect.may_be_probe else 1.0
        run = self._capture(step.program(scale, with_update=symptom is Symptom.EXCEPTION or step.keeps_update))
        if shortage := shortage_in(run.exception):
            if suspect.may_wait:
                self.suspects.append(replace(suspect, may_wait=False))
                return None
            raise _CannotReplay(f"there is not enough memory, since {shortage}")
        if symptom is Symptom.EXCEPTION:
            return replace(fault, run=run, has_update=True) if run.exception else None
        if run.exception:
            raise _CannotReplay(f"{run.exception}" if _needs_ranks(run) else f"it then raises {run.exception!r}")
        fault.run, fault.has_update = run, step.keeps_update or symptom is Symptom.UPDATE
        if symptom is Symptom.SPIKE:
            fault.doubt = "" if step.has_repeated(run) else "Run again, the step gives another loss."
        elif symptom is Symptom.HIDDEN or step.keeps_update:
            fault.doubt = "" if sampling.shows_origin(run.recording) else _STAYS_FINITE
        elif step.went_bad(run):
            fault.notes += ["The loss scale is left out, as the step fails without it too."] * suspect.may_be_probe
            fault.notes += [update_step.NOTE] * (symptom is Symptom.UPDATE)
        elif suspect.may_be_probe:
            return self._excuse(suspect, replace(fault, run=None), is_cleared=True)
        else:
            fault.doubt = _STAYS_FINITE
        return fault

    def _excuse(self, suspect: Suspect, fault: Fault[R], is_cleared: bool) -> Fault[R] | None:
        """An overflow under a loss scale is a scaler's search, as long as the scale falls."""
        self.overflows.excuse(suspect.step.number, suspect.scale, is_cleared)
        self._excused, self._excused_versions = suspect, suspect.step.rewind.versions()
        if not (self._counts_updates and self.overflows.is_stuck()):
            return None
        fault.words = (
            f"the gradients have overflowed for several steps, and the loss scale stays at {suspect.scale:,.0f}"
        )
        fault.doubt = fault.doubt or "Without the scale they are finite, so lower it, or let a scaler find it."
        return fault

    def forget_excused(self) -> None:
        """Its step has ended, and it holds a batch."""
        self._excused = None

    def keep_suspects(self) -> None:
        """The weights are about to change before `settle` can be called."""
        for suspect in self.suspects:
            suspect.step.rewind.make_last()


def _may_come_again(fault: Fault[Any]) -> bool:
    return not fault.is_explained and (fault.symptom.is_of_forward or fault.symptom is Symptom.GRADIENT)


def _has_inherited(suspect: Suspect) -> bool:
    """Whether this rank's weights were spoilt before the step, by an update that was not seen."""
    is_forward = suspect.symptom is Symptom.LOSS and ranks.has_peers() and suspect.step.can_run_forward()
    return is_forward and not all_finite(suspect.step.rewind.weights())


def _needs_ranks(run: Any) -> bool:
    return isinstance(run.exception, ranks.NeedsOtherRanks)
