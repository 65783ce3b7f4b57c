"""Tries the op under one condition: asks the reference whether it is legal, calls the op, and notes what came of it."""

from __future__ import annotations

import time

import torch

from ..analysis.checks.errors import is_out_of_memory
from ..analysis.masks import Masks
from ..model import thresholds
from ..model.graph import Failure
from ..model.op_check import FAKE_KERNEL, MEMORY, Cell, CellOutcome
from ..runtime.stats.distance import plain
from .attempts import OpAttempt, gradients_under, is_fault
from .calling import Called, Damage, Victim
from .cells import INTERPRETER_LACKS_BFLOAT16, CellMaker, Yardsticks, results_of
from .conditions import Condition, Reuse
from .example import Tensors
from .inspector import Poison
from .meeting import Meeting
from .refusals import first_line, is_deliberate, lacks_kernel, site_of_error
from .subject import Subject

_NO_MEMORY = "Memory ran out."


class DeviceLost(Exception):
    """An accelerator has stopped answering, as it does for good after an access out of bounds."""

    def __init__(self, condition: Condition, said: str) -> None:
        super().__init__(said)
        self.condition = condition


class Tester:
    """Makes attempts. The first must be on the example."""

    def __init__(self, subject: Subject, meeting: Meeting, masks: Masks) -> None:
        self.subject, self.meeting = subject, meeting
        self._yardsticks = Yardsticks(masks, meeting.is_random)
        self._forward_results: list[str] = []
        self._declared: set[str] = set()
        self._example_has_nan = False
        self._last_wide: tuple[object, Called] | None = None

    def attempt(self, condition: Condition, poison: Poison | None = None) -> OpAttempt:
        attempt = OpAttempt(condition)
        try:
            self._try(attempt, poison)
        except torch.OutOfMemoryError:
            self._fill(attempt, "skipped", _NO_MEMORY)
        except torch.AcceleratorError as error:
            raise DeviceLost(condition, first_line(error)) from None
        return attempt

    def _try(self, attempt: OpAttempt, poison: Poison | None) -> None:
        subject, condition = self.subject, attempt.condition
        tensors = condition.tensors(subject.seed)
        wide = _unless_fatal(self._wide(condition, tensors))
        attempt.largest = wide.inspector.largest
        if not self._forward_results:
            self._forward_results = [one.name for one in results_of(condition, wide) if one.kind != "gradient"]
            self._example_has_nan = _has_nan(wide)
        if condition.has_extreme_values and wide.inspector.largest_score > thresholds.LARGEST_SCORE:
            self._fill(attempt, "skipped", "A softmax gets scores so large that float32 cannot tell them apart.")
            return
        peer = None
        if subject.reference:
            peer = None if wide.error else _unless_fatal(subject.call_reference(condition, tensors))
            if reason := self._why_illegal(condition, wide, peer):
                attempt.why_illegal = reason
                self._fill(attempt, "skipped", reason)
                return
            if peer and peer.error:
                peer = None  # It lacks a kernel for this dtype, which the op may well have.

        started = time.perf_counter()
        ours = _unless_fatal(subject.call_op(condition, tensors, poison))
        attempt.seconds = time.perf_counter() - started
        _note_kernels(attempt, ours)
        if wide.error and not ours.error:
            self._fill(attempt, "skipped", f"The op's own wide run raises {first_line(wide.error)}.")
            return
        ran_forward = ours.error is None or ours.phase == "backward"
        if ran_forward and not wide.error:
            self._note_damages(attempt, ours, wide)
            CellMaker(subject, self._yardsticks, attempt, tensors, ours, wide, peer).add_cells()
        if ours.error:
            self._note_failure(attempt, ours, ours.error)
        _add_cells_without_tensor(attempt, ours)

    def _wide(self, condition: Condition, tensors: Tensors) -> Called:
        """Conditions that differ only in how the op is called share one wide run."""
        values = condition.example, condition.assignments, dict(condition.numbers)
        key = values, condition.autocast or condition.dtype, condition.incoming, condition.only_output
        if self._last_wide is None or self._last_wide[0] != key:
            self._last_wide = None  # Frees its tensors first.
            self._last_wide = key, self.subject.call_wide(condition, tensors)
        return self._last_wide[1]

    def _why_illegal(self, condition: Condition, wide: Called, peer: Called | None) -> str | None:
        """The reference says what the op must be able to take."""
        if wide.error:
            return f"The reference raises {first_line(wide.error)}."
        if peer and peer.error and not lacks_kernel(peer.error):
            return f"The reference raises {first_line(peer.error)}."
        if not (condition.is_as_given or self._example_has_nan) and _has_nan(wide):
            return "The reference gives NaN, so these values are not for this op."
        return None

    def _note_damages(self, attempt: OpAttempt, ours: Called, wide: Called) -> None:
        for damage in ours.damages:
            if self._may_write(attempt.condition, damage, wide):
                attempt.in_place.append(damage.name)
            else:
                attempt.damages.append(damage)

    def _may_write(self, condition: Condition, damage: Damage, wide: Called) -> bool:
        """Forward may write a buffer, what it declares, what its reference writes, and what is there to be filled."""
        if not damage.is_forward_write_to_operand:
            return False
        operand = condition.example.operands[damage.name]
        if damage.is_declared:
            self._declared.add(damage.name)  # Without gradients, a Function's `mark_dirty` leaves no sign.
        if operand.is_buffer or damage.name in self._declared:
            return True
        if not self.subject.reference:
            return not operand.tensor.requires_grad
        if any(other.victim is Victim.OPERAND and other.name == damage.name for other in wide.damages):
            return True
        return damage.is_returned and not operand.tensor.requires_grad

    def _note_failure(self, attempt: OpAttempt, ours: Called, error: Exception) -> None:
        condition = attempt.condition
        failure = Failure(type(error).__name__, str(error), ours.phase, site_of_error(error))
        if is_out_of_memory(failure):
            self._fill(attempt, "skipped", _NO_MEMORY)
        elif failure.kind == "InterpreterError" and torch.bfloat16 in ours.inspector.interpreted:
            self._fill(attempt, "skipped", INTERPRETER_LACKS_BFLOAT16)
        else:
            # A caller can do nothing about what comes into backward, but need not run it twice.
            may_refuse = ours.phase == "forward" or condition.reuse is Reuse.SECOND_BACKWARD
            attempt.failure = failure
            attempt.is_refusal = bool(condition.backend) or (may_refuse and is_deliberate(ours))
            outcome: CellOutcome = "wrong" if is_fault(attempt) else "refused"
            self._fill(attempt, outcome, f"Its {ours.phase} raises {first_line(error)}.")

    def _fill(self, attempt: OpAttempt, outcome: CellOutcome, detail: str) -> None:
        """Give this outcome to each result that has no cell yet."""
        condition = attempt.condition
        names = list(self._forward_results or ["output"])
        if condition.mode == "train" and self.subject.differentiated:
            names += [result.name for result in gradients_under(condition)]
        taken = {cell.result for cell in attempt.cells}
        dtype = condition.autocast or condition.dtype or ""
        attempt.cells += [
            Cell(condition.name, name, dtype, outcome, detail=detail) for name in names if name not in taken
        ]


def _unless_fatal(called: Called) -> Called:
    """Such errors say nothing about the condition."""
    if isinstance(called.error, (torch.AcceleratorError, torch.OutOfMemoryError)):
        raise called.error
    return called


def _has_nan(called: Called) -> bool:
    return any(plain(output).isnan().any() for output in called.outputs.values())


def _note_kernels(attempt: OpAttempt, ours: Called) -> None:
    inspector = ours.inspector
    attempt.custom_ops = list(dict.fromkeys(inspector.custom_ops))
    attempt.wrong_fakes = inspector.wrong_fakes
    attempt.is_interpreted = bool(inspector.interpreted)
    attempt.has_bare_kernel = inspector.has_bare_kernel
    attempt.blanks = list(dict.fromkeys(one.site for one in inspector.allocations if one.is_blank and one.site))


def _add_cells_without_tensor(attempt: OpAttempt, ours: Called) -> None:
    name = attempt.condition.name
    if attempt.damages:
        attempt.cells.append(Cell(name, MEMORY, "", "wrong", detail="It writes memory that is not its to write."))
    elif not ours.error:
        attempt.cells.append(Cell(name, MEMORY, "", "right"))
    if attempt.wrong_fakes:
        detail = f"It gives {attempt.wrong_fakes[0].described}."
        attempt.cells.append(Cell(name, FAKE_KERNEL, "", "wrong", detail=detail))
    elif ours.inspector.has_tried_fakes:
        attempt.cells.append(Cell(name, FAKE_KERNEL, "", "right"))
