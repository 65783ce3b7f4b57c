"""Decides which numbers of a script are losses, and has the monitor check those.

What backward starts from is a loss. But a loop with a guard never runs backward from a bad one: it skips the step, or
puts a zero in its place. So the other scalars that it has made of a model's output may be losses too. One of them is

- a loss, if the loop has tested it for inf or NaN, unless it then trains on a loss that leaves it out;
- a loss, if it comes from a line that has made a loss before, or if no line has yet;
- a metric otherwise. A metric may be NaN in a healthy run, so it is passed over, and the verdict only names its line.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import torch

from ..runtime.internals.dispatcher import unobserved
from .finite_checks import has_nan_or_overflow, number_in
from .monitor import Monitor
from .observation import is_in_cuda_graph
from .tape import Frame, Slot
from .taped_step import TapedStep

_Scalars = Iterable[tuple[Slot, torch.Tensor]]


class ScriptLosses:
    """`passed_over`: the first step and line with an inf or NaN number that was taken for no loss."""

    def __init__(self, monitor: Monitor[Any]) -> None:
        self.passed_over: tuple[int, Frame] | None = None
        self._monitor = monitor
        self._loss_lines: set[tuple[Frame, ...]] = set()  # Those that have made a loss, or a term of one.

    def check_backward(self, step: TapedStep, roots: Any, series: int) -> None:
        """Check the losses that a backward pass has started from, and the scalars that the loop made on the way."""
        tape = step.tape
        with unobserved():
            losses = [tape.unscaled(root) for root in roots if root.numel() == 1]
            slots = [slot for slot in map(tape.slot_of, roots) if slot and slot.is_from_model]
        terms = {term for slot in slots for term in slot.with_terms()}
        self._loss_lines |= {term.lines for term in terms}
        # A guard may put a zero in the place of the loss. If the loop trains on, it has only left out a term.
        if tape.tested and slots and any(number_in(loss) != 0 for loss in losses):
            self._pass_over(step, [(slot, scalar) for slot, scalar in tape.tested if slot not in terms])
            tape.tested = [(slot, scalar) for slot, scalar in tape.tested if slot in terms]
        self._check_unused_scalars(step)
        tape.tested = []
        tape.forget_forward()
        if losses:
            self._monitor.check_loss(step, losses, series, scale=step.inner_scale)

    def check_taken_gradients(self, step: TapedStep, roots: Any) -> None:
        """Check what `torch.autograd.grad` has started from. The loop may or may not train on its results."""
        self._check_first_bad(step, [(slot, root) for root in roots if (slot := step.tape.slot_of(root))])
        step.tape.forget_forward()

    def check_dropped_forward(self, step: TapedStep) -> None:
        """If the loop has run a model and no backward pass from it, check whether it found the result wanting."""
        tape = step.tape
        if tape.open_models and not is_in_cuda_graph():
            self._check_unused_scalars(step)
            if tape.tested_output:
                slot, output = tape.tested_output
                if has_nan_or_overflow(output):
                    tape.add_dropped_loss(slot, output)
                    self._monitor.check_output(step, output)
        tape.tested = []
        tape.forget_forward()

    def _check_unused_scalars(self, step: TapedStep) -> None:
        """Check the losses among the scalars that no backward pass has started from, and pass over the metrics."""
        losses = list(step.tape.tested)
        metrics = []
        for slot, scalar in step.tape.loose:
            if not self._loss_lines or slot.lines in self._loss_lines:
                losses.append((slot, scalar))
            else:
                metrics.append((slot, scalar))
        self._check_first_bad(step, losses)
        self._pass_over(step, metrics)

    def _check_first_bad(self, step: TapedStep, losses: _Scalars) -> None:
        """Give the monitor the first of these that is NaN or +inf, and have a replay return it too."""
        with unobserved():
            for slot, loss in losses:
                if loss.numel() == 1 and _is_bad(loss):
                    step.tape.add_dropped_loss(slot, loss.detach())
                    self._monitor.check_loss(step, [loss], scale=step.inner_scale)
                    return

    def _pass_over(self, step: TapedStep, scalars: _Scalars) -> None:
        for slot, scalar in scalars:
            if self.passed_over is None and slot.lines and _is_bad(scalar):
                self.passed_over = step.number, slot.lines[-1]


def _is_bad(scalar: torch.Tensor) -> bool:
    number = number_in(scalar)
    return math.isnan(number) or number == math.inf
