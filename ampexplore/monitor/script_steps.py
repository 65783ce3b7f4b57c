"""The steps of an unchanged script, for the monitor. Each is taped, so that it can run again."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from ..model.recording import Settings
from ..rerun.loss_scale import with_scale, with_seeds_times
from ..runtime.internals import frames, ranks
from ..runtime.internals.amp import scale_of
from ..runtime.internals.autograd import in_backward
from ..runtime.internals.dispatcher import unobserved
from ..runtime.internals.fakes import FakeTensor, FunctionalTensor
from ..runtime.internals.hook_points import hook
from ..runtime.internals.modes import top_dispatch_mode, torch_function_off
from ..runtime.internals.transforms import are_transforms_active
from ..runtime.program.dispatch import TransparentDispatchMode
from ..runtime.program.program import Program
from ..runtime.program.run import nodes_behind
from ..runtime.program.undo import NoUndo
from .block import modules_here
from .finite_checks import GradientChecks, all_finite, has_nan_or_overflow, number_in
from .monitor import Monitor, Purpose
from .observation import is_in_cuda_graph
from .playback import has_losses_of, losses_in, program_of
from .rewind import Carried, Rewind
from .script import Listener, StepFinder
from .settings import settings_for
from .step import Replayed, TrainingStep
from .stored import StoredChecks
from .tail import Tail
from .tape import Frame, Slot, Tape
from .taper import Taper
from .whole_calls import Served

_MOST_MODEL_CALLS = 8  # A tape holds the batch of each, so a long step gets a new one now and then.
_MOST_SERIES = 8


class TapedStep(TrainingStep):
    def __init__(self, number: int, settings: Settings, carried: Carried) -> None:
        self.number, self._settings = number, settings
        self.rewind = Rewind(lasts=False, carried=carried)
        self.tape = Tape(settings.device, False, self.rewind)
        self.has_scaler = False
        self.inner_scale = 1.0  # Of gradients that the loop has taken, to go on computing with them.

    def obstacle(self) -> str:
        return self.tape.problem or super().obstacle()

    def can_run_forward(self) -> bool:
        return not self.tape.problem and super().can_run_forward()

    def program(self, without_scale: float = 1.0, with_update: bool = False) -> Program:
        if self.obstacle():
            self.tape.keep_only_forward()
        settings = replace(self._settings, mode="train" if self.tape.has_backward else "no_grad")
        program = program_of(self.tape, modules_here(), settings, frames.caller_site(), with_update)
        if without_scale == 1:
            return program
        return with_scale(program, 1.0) if self.has_scaler else with_seeds_times(program, 1 / without_scale)

    def losses_in(self, run: Replayed) -> list[torch.Tensor]:
        return losses_in(run.output)

    def has_repeated(self, run: Replayed) -> bool:
        return has_losses_of(self.tape, run)


class ScriptSteps(Listener):
    """Tells a monitor the facts of each step that its `finder` finds. `when_done` is called once that needs no more.

    `rules` are those that were asked for. `with_all_ranks`: every rank of the job runs under this command.

    `passed_over`: the first step and line with an inf or NaN number that was taken for no loss.
    """

    def __init__(
        self,
        monitor: Monitor[Any],
        rules: str | None,
        inference: bool,
        with_all_ranks: bool,
        when_done: Callable[[], None],
    ) -> None:
        self.finder = StepFinder(None, self, inference)
        self.step: TapedStep | None = None
        self._monitor, self._rules, self._when_done = monitor, rules, when_done
        self._may_gather = with_all_ranks
        self._carried = Carried()
        self._scalers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._gradients: GradientChecks | None = None
        self._tail: Tail | None = None
        self._stored, self._stored_at = StoredChecks(), 0
        self._loss_lines: set[tuple[Frame, ...]] = set()  # Those that have made a loss, or a term of one.
        self._unjudged: Any = None  # The roots of the backward pass that is running.
        self.passed_over: tuple[int, Frame] | None = None
        self.failed_step: int | None = None
        self.rank: int | None = None  # Only in a job of several.
        self.has_seen_update = False
        self._passes = 0  # Of backward, in this step.
        self._has_news = False  # A backward pass has ended since the last `_settle`.

    def hook(self, stack: ExitStack) -> None:
        """Before the finder's hooks, which must be the outermost."""
        self.taper = taper = Taper(stack)
        taper.hook_compile(stack)
        taper.before_backward, taper.after_call, taper.after_closure = self._end_sample, self._after_call, self._agree

        @hook(stack, "torch.amp.GradScaler.__init__")
        def init(stock: Any, scaler: Any, /, *args: Any, **kwargs: Any) -> None:
            stock(scaler, *args, **kwargs)
            self._scalers.add(scaler)

    def conclude(self, failure: BaseException | None) -> None:
        """The script has ended."""
        self._close_tail()
        if self.step and self.taper.tape:
            self.failed_step = self.step.number if failure else None
            with self._apart():
                self._check_given_up(self.step)
            if isinstance(failure, Exception):
                self._monitor.note_exception(self.step)
        self.taper.end()
        with self.finder.paused():
            self._monitor.finish()
            if self.step and self.finder.ended + self.finder.has_gradients():
                self._check_stored(self.finder.ended + self.finder.has_gradients())

    @cached_property
    def _settings(self) -> Settings:
        """The device is looked for only once the script has begun a step."""
        return settings_for(self._rules)

    # What the finder tells.

    def start(self) -> None:
        self._passes = 0
        self.rank = ranks.position()[0] if ranks.has_peers() else self.rank
        self._carried.next_step()
        self._monitor.forget_excused()
        self.taper.begin(self._new_step(self.finder.ended + 1).tape)

    def before_call(self, model: Any) -> bool:
        step = self.step
        assert step
        tape = step.tape
        has_given_up = tape.has_waited and id(model) in tape.open_models
        if has_given_up:
            with self._apart():
                self._check_given_up(step)
                self._monitor.end_observation()
            self._settle()
        if not self.taper.tape:
            return True
        is_spent = tape.model_calls >= _MOST_MODEL_CALLS or self._monitor.holds(step)
        is_spent |= bool(tape.losses and step.obstacle())  # Forward may run again, but not what came before it.
        is_spent |= tape.has_written_weights
        if is_spent and not tape.open_models:
            step = self._new_step(step.number)
            self.taper.replace_tape(step.tape)
        if model is None or not torch.is_grad_enabled():
            return has_given_up
        with self.taper.away():
            self._stored.meet_modules([model] if isinstance(model, torch.nn.Module) else ())
            return self._monitor.observe_forward(step, step.number, lambda: self._settings) or has_given_up

    def backward(self, run: Callable[[], Any], roots: Any, accumulates: bool) -> Any:
        if in_backward():
            if self._gradients and accumulates:
                self._gradients.listen(_nodes(roots))
            return run()
        step = self.step
        if step is None or not all(map(_is_real, roots)) or is_in_cuda_graph() or _is_captured():
            return run()
        gradients = self._gradients = self._monitor.gradients()
        is_stale = False
        try:
            if accumulates:
                gradients.listen(_nodes(roots))
                self._begin_pass(step, roots)
                is_stale = self._is_stale(step, gradients)
            result = run()
        finally:
            self._gradients = None
            gradients.close()
        with unobserved():
            if accumulates:
                self._check_pass(step, gradients)
            elif not any(gradient is not None and gradient.requires_grad for gradient in result):
                self._check_taken_gradients(step, roots)
            elif all_finite(map(step.tape.unscaled, roots)) and any(map(step.tape.is_scaled, roots)):
                step.inner_scale = self._scale(step)
        if is_stale:
            with self._apart():
                self._monitor.note_stale_gradients(step)
        return result

    def before_update(self, stepper: Any) -> None:
        self._agree()
        if self.step and self._gradients:  # A hook steps within backward.
            self._check_losses(self.step)
        if self.step and self._monitor.suspects and not self.taper.is_outermost():
            self._monitor.keep_suspects()  # The update is within a call that has yet to return.
        if self.step and isinstance(stepper, torch.optim.Optimizer):
            self._monitor.before_unguarded_update(self.step)
            if self.step.tape.has_edits and self.taper.is_outermost() and not (is_in_cuda_graph() or _is_captured()):
                with self._apart():
                    self._monitor.check_edited_gradients(self.step, stepper, self.step.tape.late_numbers)

    def after_update(self, stepped: list[Any]) -> None:
        if self.step is None or is_in_cuda_graph() or _is_captured():
            return
        if stepped and not self._monitor.suspects:
            self.has_seen_update = True
            with self._apart():
                self._monitor.check_update(self.step, stepped[-1], self._settings)
        if self.taper.is_outermost() or not self.taper.tape:
            self._settle()

    def start_tail(self) -> None:
        if self.step is None or not self.taper.is_outermost():
            return
        self._end_tape()
        if self.step is None:
            return
        if self._monitor.sampler.is_due(self.step.number):
            self._stored.meet_modules(modules_here().modules())
        if self._monitor.observe_tail(self.step, lambda: self._settings):
            self._tail = Tail(self.finder.optimizers.weights(), None, self._stored)

    def stop(self) -> None:
        self._close_tail()
        self._end_tape()
        if self.step and self._monitor.sampler.is_due(self.step.number):
            with self._apart():
                self._check_stored(self.step.number)
            self._leave_if_done()

    def serve(self, call: Served) -> Any:
        self._carried.next_step()
        step, monitor = self._new_step(self.finder.served), self._monitor
        monitor.observe_forward(step, step.number, lambda: self._settings)
        self.taper.begin(step.tape)
        try:
            monitor.check_output(step, result := self.taper.served(call))
        except Exception:
            monitor.note_exception(step)
            raise
        finally:
            self.taper.end()
            monitor.end_observation()
            monitor.check_hidden()
            self._settle()
        return result

    def after_inner_call(self, output: Any) -> None:
        """`generate` returns only tokens, so the calls within it count too. The first is enough for a sample."""
        assert self.step
        self._end_sample()
        self._monitor.check_output(self.step, output)

    # The facts.

    def _begin_pass(self, step: TapedStep, roots: Any) -> None:
        tape = step.tape
        if self._passes and tape.has_edits and not (tape.model_calls or self.finder.optimizers):
            self.finder.ended += 1  # With no module and no optimizer, only an update by hand tells that a step is over.
        tape.has_edits = False
        tape.late_numbers.clear()
        step.number, self._unjudged = self.finder.ended + 1, roots

    def _is_stale(self, step: TapedStep, gradients: GradientChecks) -> bool:
        """Backward adds to what `.grad` holds, so its own gradients do not tell."""
        is_due = self._monitor.overflows.came_before(step.number) or self._monitor.sampler.is_due(step.number)
        return is_due and not self._passes and self.finder.optimizers.would_all_be_spoilt(gradients.leaves)

    def _check_pass(self, step: TapedStep, gradients: GradientChecks) -> None:
        self._check_losses(step)
        self._monitor.check_gradients(step, gradients, lambda: self._scale(step), min(self._passes, _MOST_SERIES))
        self._passes, self._has_news = self._passes + 1, True

    def _check_losses(self, step: TapedStep) -> None:
        roots, self._unjudged, tape = self._unjudged, None, step.tape
        if roots is None:
            return
        with unobserved():
            losses = [tape.unscaled(root) for root in roots if root.numel() == 1]
            slots = [slot for root in roots if (slot := tape.slot_of(root)) and slot.is_from_model]
        terms = set().union(*(slot.with_terms() for slot in slots))
        self._loss_lines |= {term.lines for term in terms}
        # A guard may put a zero in the place of the loss. If the loop trains on, it has only left out a term.
        if tape.tested and slots and any(map(number_in, losses)):
            self._pass_over(step, [pair for pair in tape.tested if pair[0] not in terms])
            tape.tested = [pair for pair in tape.tested if pair[0] in terms]
        self._check_open_scalars(step)
        tape.tested = []
        tape.forget_forward()
        if losses:
            self._monitor.check_loss(step, losses, min(self._passes, _MOST_SERIES), scale=step.inner_scale)

    def _check_open_scalars(self, step: TapedStep) -> None:
        """One that the loop has not tested is a metric, if the losses so far have come from other lines."""
        tape, lines = step.tape, self._loss_lines
        losses = [pair for pair in tape.loose if not lines or pair[0].lines in lines]
        self._check_scalars(step, [*tape.tested, *losses])
        self._pass_over(step, [pair for pair in tape.loose if lines and pair[0].lines not in lines])

    def _pass_over(self, step: TapedStep, scalars: list[tuple[Slot, torch.Tensor]]) -> None:
        for slot, scalar in scalars:
            if self.passed_over is None and slot.lines and not number_in(scalar) < math.inf:
                self.passed_over = step.number, slot.lines[-1]

    def _check_stored(self, number: int) -> None:
        if self._monitor.fault is None and not (is_in_cuda_graph() or _is_captured()):
            self._monitor.note_stored(number, self._stored.spoilt(self.finder.optimizers), self._stored_at)
            self._stored_at = number

    def _check_taken_gradients(self, step: TapedStep, roots: Any) -> None:
        """After `torch.autograd.grad`, whose results the loop may or may not train on."""
        self._has_news = True
        self._check_scalars(step, [(slot, root) for root in roots if (slot := step.tape.slot_of(root))])
        step.tape.forget_forward()

    def _check_given_up(self, step: TapedStep) -> None:
        """The loop has run a model, and no backward pass from it. It may have found its loss wanting."""
        tape = step.tape
        if tape.open_models and not is_in_cuda_graph():
            self._check_open_scalars(step)
            if tape.tested_output and has_nan_or_overflow(tape.tested_output[1]):
                tape.give_up(tape.tested_output)
                self._monitor.check_output(step, tape.tested_output[1])
        tape.tested = []
        tape.forget_forward()

    def _check_scalars(self, step: TapedStep, scalars: list[tuple[Slot, torch.Tensor]]) -> None:
        with unobserved():
            for slot, scalar in scalars:
                if scalar.numel() == 1 and not number_in(scalar) < math.inf:
                    step.tape.give_up((slot, scalar.detach()))
                    self._monitor.check_loss(step, [scalar], scale=step.inner_scale)
                    return

    def _scale(self, step: TapedStep) -> float:
        scalers = [scaler for scaler in self._scalers if scale_of(scaler) is not None]
        step.has_scaler = bool(scalers)
        return max(scaler.get_scale() for scaler in scalers) if scalers else step.tape.scale

    # The moments at which a model may run.

    def _after_call(self) -> None:
        if self._has_news:
            self._has_news = False
            with self._apart():
                self._monitor.end_observation()
                self._monitor.check_hidden()
            self._settle()

    def _settle(self) -> None:
        if not self._gathers():
            with self._apart():
                self._monitor.settle()
            self._leave_if_done()

    def _gathers(self) -> bool:
        """Whether a replay has to wait until all ranks have gathered the weights."""
        return self._may_gather and self.step is not None and self.step.rewind.can_be_gathered()

    def _agree(self) -> None:
        """All ranks come here once before each update. If any has a suspect, they gather. Then each works alone."""
        step, monitor = self.step, self._monitor
        if not (step and self._passes and self._gathers()):
            return
        self._passes = 0
        with self._apart():
            if not ranks.on_any_rank(bool(monitor.suspects or monitor.fault)):
                return
            _gather(step, [suspect.step for suspect in monitor.suspects])
            monitor.settle()
            if ranks.on_any_rank(monitor.fault is not None):
                self._may_gather = False
                monitor.note_fault_elsewhere(step)
                monitor.settle()
        self._leave_if_done()

    def _leave_if_done(self) -> None:
        if self._monitor.is_done and not self._gathers():
            with self._apart():
                self._monitor.end_observation()
            self.finder.give_up()
            self.taper.end()
            self.step = None
            self._when_done()

    # The tape, and the recordings.

    def _new_step(self, number: int) -> TapedStep:
        if self.step and not self._monitor.holds(self.step):
            self.step.tape.discard()
        self.step = TapedStep(number, self._settings, self._carried)
        return self.step

    def _end_tape(self) -> None:
        if self.step and self.taper.tape:
            with self._apart():
                self._check_given_up(self.step)
                self._monitor.end_observation()
                self._monitor.check_hidden()
            self.taper.end()
            self._settle()

    def _end_sample(self) -> None:
        if self._monitor.observes is Purpose.SAMPLE:
            with self._apart():
                self._monitor.end_observation()

    def _close_tail(self) -> None:
        if self._tail:
            self._tail.close()
            self._tail = None
            self._monitor.end_observation()

    @contextmanager
    def _apart(self) -> Iterator[None]:
        with self.finder.paused(), self.taper.away():
            yield


def _gather(step: TapedStep, suspects: list[TrainingStep]) -> None:
    try:
        step.rewind.gather()
    except RuntimeError as refusal:
        step.tape.problem = str(refusal)
    for suspect in suspects:  # The weights have not changed since any of them.
        suspect.rewind.unsharded = step.rewind.unsharded


def _is_captured() -> bool:
    """Whether the script is within an `ax.capture` of its own, whose runs are undone and so are no training."""
    mode = top_dispatch_mode()
    return isinstance(mode, TransparentDispatchMode) and not isinstance(mode.undo, NoUndo)


def _is_real(root: Any) -> bool:
    """Tracers and `torch.func` run the engine too."""
    if not isinstance(root, torch.Tensor) or torch.compiler.is_compiling() or are_transforms_active():
        return False
    return not isinstance(root, (FakeTensor, FunctionalTensor))


def _nodes(roots: Any) -> list[Any]:
    with torch_function_off():
        return nodes_behind(roots)
