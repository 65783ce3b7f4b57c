"""Runs a suspect step again, and says what that shows. What follows from it is for the monitor to decide."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Generic

from ..runtime.internals import ranks
from ..runtime.memory.room import shortage_in
from ..runtime.program.program import Program
from . import sampling, update_step
from .finite_checks import all_finite
from .pause import PutOff
from .step import Fault, R, Suspect, Symptom

_STAYS_FINITE = "Run again, the step stays finite. The cause may be in compiled or outside code."


class Ruling(Enum):
    """What has come of a suspect."""

    FAULT = auto()  # It is one. Where no replay shows the cause, the fault's `doubt` says why.
    PUT_OFF = auto()  # It is a fault, and can run again only once the loop has ended.
    NOT_OF_THE_STEP = auto()  # A replay does not bear out a hunch, or does not raise as the script has.
    FINITE_UNSCALED = auto()  # Its gradients overflowed under a loss scale, and without the scale they do not.
    UNTRIED_OVERFLOW = auto()  # They overflowed under a loss scale, and no replay could be made to tell more.
    AWAITS_ROOM = auto()  # The replay ran out of memory, and there will be more after backward.


@dataclass(slots=True, frozen=True)
class Examined(Generic[R]):
    """A ruling, and the `fault` to report if the step counts as one."""

    ruling: Ruling
    fault: Fault[R]


class _CannotReplay(Exception):
    """Its message says why."""


def examine(suspect: Suspect, capture: Callable[[Program], R], has_loop_ended: bool) -> Examined[R]:
    """Run the step again with `capture`, if that does no harm, and rule on it. No failure of that reaches the loop."""
    examined = _examine(suspect, capture, has_loop_ended)
    if suspect.is_hunch and not (examined.fault.run and sampling.hides_an_overflow(examined.fault.run.recording)):
        return replace(examined, ruling=Ruling.NOT_OF_THE_STEP)
    return examined


def _examine(suspect: Suspect, capture: Callable[[Program], R], has_loop_ended: bool) -> Examined[R]:
    step = suspect.step
    if suspect.symptom is Symptom.RECEIVED or _has_inherited(suspect):
        received: Fault[R] = Fault(step.number, Symptom.RECEIVED, Symptom.RECEIVED.value)
        return Examined(Ruling.FAULT, replace(received, doubt="That rank has the cause."))
    fault: Fault[R] = Fault(step.number, suspect.symptom, suspect.words or suspect.symptom.value)
    try:
        fault.notes += _check_obstacles(suspect)
        if not has_loop_ended:
            _check_harm(suspect)
        return _replay(suspect, fault, capture)
    except PutOff as delay:
        fault.doubt = f"The step cannot run again while the loop goes on: {delay}."
        ruling = Ruling.FAULT if delay.for_good else Ruling.PUT_OFF
    except Exception as error:  # Whatever goes wrong here, it must not end the training.
        fault.doubt = f"The step cannot run again: {str(error).rstrip('.')}."
        ruling = Ruling.FAULT
    return Examined(Ruling.UNTRIED_OVERFLOW if suspect.may_be_scale_search else ruling, fault)


def _has_inherited(suspect: Suspect) -> bool:
    """Whether this rank's weights were spoilt before the step, by an update that was not seen."""
    if suspect.symptom is not Symptom.LOSS or not ranks.has_peers():
        return False
    return suspect.step.can_run_forward() and not all_finite(suspect.step.rewind.weights())


def _check_obstacles(suspect: Suspect) -> list[str]:
    """Raise if no replay could show the symptom. Otherwise return notes on what a replay leaves out."""
    obstacle = suspect.step.obstacle()
    if suspect.may_be_scale_search and suspect.symptom is Symptom.LOSS:
        raise _CannotReplay("the loop takes the scale out of its gradients by itself")
    if not obstacle:
        return []
    if suspect.symptom.is_of_forward and suspect.step.can_run_forward():
        return [f"Only forward has run again, as {obstacle}."]
    raise _CannotReplay(obstacle)


def _check_harm(suspect: Suspect) -> None:
    """Raise `PutOff` if the loop would notice a replay. The rule is stricter for a step that may be healthy."""
    rewind = suspect.step.rewind
    may_be_healthy = suspect.may_be_scale_search or suspect.is_hunch
    harm = rewind.possible_side_effect() if may_be_healthy else rewind.harm_to_loop()
    if harm:
        raise PutOff(harm)


def _replay(suspect: Suspect, fault: Fault[R], capture: Callable[[Program], R]) -> Examined[R]:
    """Capture the step. The loss scale is left out if it may be to blame, and the update unless it may be."""
    step = suspect.step
    has_raised = suspect.symptom is Symptom.EXCEPTION
    scale = suspect.scale if suspect.may_be_scale_search else 1.0
    run = capture(step.program(without_scale=scale, with_update=has_raised or step.keeps_update))
    if shortage := shortage_in(run.exception):
        if suspect.may_wait:
            return Examined(Ruling.AWAITS_ROOM, fault)
        raise _CannotReplay(f"there is not enough memory, since {shortage}")
    if has_raised and run.exception:
        return Examined(Ruling.FAULT, replace(fault, run=run, has_update=True))
    if has_raised:
        return Examined(Ruling.NOT_OF_THE_STEP, fault)
    if isinstance(run.exception, ranks.NeedsOtherRanks):
        raise _CannotReplay(str(run.exception))
    if run.exception:
        raise _CannotReplay(f"it then raises {run.exception!r}")
    return _look_for_symptom(suspect, fault, run)


def _look_for_symptom(suspect: Suspect, fault: Fault[R], run: R) -> Examined[R]:
    """Rule on a replay that has run to its end. It explains the fault only if it goes wrong as the step did."""
    step, symptom = suspect.step, suspect.symptom
    fault.run = run
    fault.has_update = step.keeps_update or symptom is Symptom.UPDATE
    if symptom is Symptom.SPIKE:
        if not step.has_repeated(run):
            fault.doubt = "Run again, the step gives another loss."
    elif symptom is Symptom.HIDDEN or step.keeps_update:  # Its loss and gradients were finite, so look within.
        if not sampling.shows_origin(run.recording):
            fault.doubt = _STAYS_FINITE
    elif step.went_bad(run):
        if suspect.may_be_scale_search:
            fault.notes.append("The loss scale is left out, as the step fails without it too.")
        if symptom is Symptom.UPDATE:
            fault.notes.append(update_step.NOTE)
    elif suspect.may_be_scale_search:
        return Examined(Ruling.FINITE_UNSCALED, replace(fault, run=None))
    else:
        fault.doubt = _STAYS_FINITE
    return Examined(Ruling.FAULT, fault)
