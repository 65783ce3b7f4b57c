"""The steps of an unchanged script, for the monitor of `run --watch`.

Three things happen here as the finder tells of a step. Its calls are taped, so that it can run again. Its facts are
given to the monitor. And the monitor is told to settle, wherever a model may run: after the loop's `backward()` has
returned, after the update, and where a forward pass is dropped or the step ends.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

import torch

from ..model.recording import Settings
from ..runtime.internals import ranks
from ..runtime.internals.amp import scale_of
from ..runtime.internals.autograd import in_backward
from ..runtime.internals.dispatcher import unobserved
from ..runtime.internals.fakes import FakeTensor, FunctionalTensor
from ..runtime.internals.hook_points import hook
from ..runtime.internals.modes import top_dispatch_mode, torch_function_off
from ..runtime.internals.transforms import are_transforms_active
from ..runtime.program.dispatch import TransparentDispatchMode
from ..runtime.program.run import nodes_behind
from ..runtime.program.undo import NoUndo
from .block import modules_here
from .carried import Carried
from .finite_checks import GradientChecks, all_finite
from .monitor import Monitor, Purpose
from .observation import is_in_cuda_graph
from .script_losses import ScriptLosses
from .settings import settings_for
from .step_finder import StepFinder
from .step_listener import Listener
from .stored import StoredChecks
from .tail import Tail
from .taped_step import TapedStep
from .taper import Taper
from .whole_calls import Served

_MOST_MODEL_CALLS = 8  # A tape holds the batch of each, so a long step gets a new one now and then.
_MOST_SERIES = 8  # Later backward passes of a step share one history of their losses.


class ScriptSteps(Listener):
    """Tells a monitor the facts of each step that its `finder` finds. `when_done` is called once that needs no more.

    `rules` are those that were asked for. `with_all_ranks`: every rank of the job runs under this command.

    - `step`: the latest step. None before the first, and once the monitor is done.
    - `failed_step`: the number of the step within which the script has failed.
    - `rank`: this process's, in a job of several.
    - `has_seen_update`: the weights have been checked after an optimizer's step.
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
        self.losses = ScriptLosses(monitor)
        self.step: TapedStep | None = None
        self.failed_step: int | None = None
        self.rank: int | None = None
        self.has_seen_update = False
        self._monitor = monitor
        self._rules = rules
        self._when_done = when_done
        self._may_gather = with_all_ranks
        self._carried = Carried()
        self._scalers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._stored = StoredChecks()
        self._stored_at = 0  # The last step after which the stored tensors were checked.
        self._tail: Tail | None = None
        # The backward passes of this step.
        self._passes = 0
        self._gradients: GradientChecks | None = None  # Of the one that is running.
        self._unchecked_roots: Any = None  # Its losses, until they have been checked.
        self._backward_awaits_settle = False  # One has ended, and the monitor has not settled since.

    def hook(self, stack: ExitStack) -> None:
        """Patch torch until `stack` closes. Call it before `finder.searching`, whose patches must be the outermost."""
        self.taper = Taper(stack)
        self.taper.hook_compile(stack)
        self.taper.before_backward = self._end_sample
        self.taper.after_call = self._after_call
        self.taper.after_closure = self._settle_with_other_ranks

        @hook(stack, "torch.amp.GradScaler.__init__")
        def init(stock: Any, scaler: Any, /, *args: Any, **kwargs: Any) -> None:
            stock(scaler, *args, **kwargs)
            self._scalers.add(scaler)

    def conclude(self, failure: BaseException | None) -> None:
        """Check what is left of the last step, and have the monitor finish. Call it when the script has ended."""
        self._close_tail()
        if self.step and self.taper.tape:  # It has ended within this step.
            self.failed_step = self.step.number if failure else None
            with self._own_work():
                self.losses.check_dropped_forward(self.step)
            if isinstance(failure, Exception):
                self._monitor.note_exception(self.step)
        self.taper.end()
        with self.finder.paused():
            self._monitor.finish()
            if self.step and self.finder.reached:
                self._check_stored(self.finder.reached)

    @cached_property
    def _settings(self) -> Settings:
        """The device is looked for only once the script has begun a step."""
        return settings_for(self._rules)

    # Forward.

    def start(self) -> None:
        """Begin a tape."""
        self._passes = 0
        if ranks.has_peers():
            self.rank = ranks.position()[0]
        self._carried.next_step()
        self._monitor.begin_step()
        self.taper.begin(self._new_step(self.finder.counted + 1).tape)

    def before_call(self, model: Any) -> bool:
        """Judge a forward pass that the loop has dropped, change to a new tape if need be, and perhaps record.

        True has the finder make the call again, through the patches that torch has by then. They change when a
        recording begins, and may have changed where the monitor has settled: after a dropped forward, or with no tape.
        """
        step = self.step
        assert step
        # A guard has read a number and gone on to the next batch, with no backward pass between.
        has_dropped_forward = step.tape.has_read_number and id(model) in step.tape.open_models
        if has_dropped_forward:
            with self._own_work():
                self.losses.check_dropped_forward(step)
                self._monitor.end_observation()
            self._settle()
        if not self.taper.tape:  # The monitor is done, or the step's tape has ended.
            return True
        must_call_again = has_dropped_forward
        if self._needs_new_tape(step):
            step = self._new_step(step.number)
            self.taper.replace_tape(step.tape)
        if model is None or not torch.is_grad_enabled():
            return must_call_again
        with self.taper.without_tape():
            if isinstance(model, torch.nn.Module):
                self._stored.meet_modules([model])
            has_begun_recording = self._monitor.observe_forward(step, step.number, lambda: self._settings)
        return must_call_again or has_begun_recording

    def _needs_new_tape(self, step: TapedStep) -> bool:
        """Whether the next micro-batch should run again by itself, and not after those on this tape."""
        tape = step.tape
        if tape.open_models:  # Their backward pass is still to come.
            return False
        if tape.model_calls >= _MOST_MODEL_CALLS or tape.has_written_weights or self._monitor.may_replay(step):
            return True
        return bool(tape.losses and step.obstacle())  # A replay would end before the first backward pass.

    def _new_step(self, number: int) -> TapedStep:
        if self.step and not self._monitor.may_replay(self.step):
            self.step.tape.discard()
        self.step = TapedStep(number, self._settings, self._carried)
        return self.step

    def _end_sample(self) -> None:
        """End the recording if it is a sample, which needs only forward."""
        if self._monitor.observes is Purpose.SAMPLE:
            with self._own_work():
                self._monitor.end_observation()

    # Backward.

    def backward(self, run: Callable[[], Any], roots: Any, accumulates: bool) -> Any:
        """Run a backward pass, reading its gradients as it makes them, and then check its losses and gradients."""
        if in_backward():  # A reentrant checkpoint's, whose gradients belong to the pass around it.
            if self._gradients and accumulates:
                self._gradients.listen(_nodes(roots))
            return run()
        step = self.step
        if step is None or not all(map(_is_real, roots)) or _has_no_effect_now():
            return run()
        gradients = self._gradients = self._monitor.new_gradient_checks()
        starts_stale = False
        try:
            if accumulates:
                gradients.listen(_nodes(roots))
                self._begin_pass(step, roots)
                starts_stale = self._starts_stale(step, gradients)
            result = run()
        finally:
            self._gradients = None
            gradients.close()
        with unobserved():
            if accumulates:
                self._check_pass(step, gradients)
            else:
                self._check_autograd_grad(step, roots, result)
        if starts_stale:
            with self._own_work():
                self._monitor.note_stale_gradients(step)
        return result

    def _begin_pass(self, step: TapedStep, roots: Any) -> None:
        tape = step.tape
        # With no module and no optimizer, only an update by hand tells that a step is over.
        is_bare_loop = not tape.model_calls and not self.finder.optimizers
        if is_bare_loop and self._passes and tape.has_edits:
            self.finder.counted += 1
        tape.has_edits = False
        tape.late_numbers.clear()
        step.number = self.finder.counted + 1
        self._unchecked_roots = roots

    def _starts_stale(self, step: TapedStep, gradients: GradientChecks) -> bool:
        """Whether `.grad` holds inf or NaN before the step's first pass, whose own gradients would not tell.

        That is looked at only after an overflow, and in the steps that are due for a sample.
        """
        is_due = self._monitor.overflows.came_before(step.number) or self._monitor.sampler.is_due(step.number)
        return is_due and not self._passes and self.finder.optimizers.would_all_be_spoilt(gradients.leaves)

    def _check_pass(self, step: TapedStep, gradients: GradientChecks) -> None:
        self._check_losses(step)
        self._monitor.check_gradients(step, gradients, lambda: self._loss_scale(step), self._series)
        self._passes += 1
        self._backward_awaits_settle = True

    def _check_losses(self, step: TapedStep) -> None:
        """Check those of the latest backward pass, once."""
        roots, self._unchecked_roots = self._unchecked_roots, None
        if roots is not None:
            self.losses.check_backward(step, roots, self._series)

    def _check_autograd_grad(self, step: TapedStep, roots: Any, gradients: Any) -> None:
        """Check a call of `torch.autograd.grad`. If its results go into a later loss, only note the scale in them."""
        builds_graph = any(gradient is not None and gradient.requires_grad for gradient in gradients)
        if not builds_graph:
            self._backward_awaits_settle = True
            self.losses.check_taken_gradients(step, roots)
        elif all_finite(map(step.tape.unscaled, roots)) and any(map(step.tape.is_scaled, roots)):
            step.inner_scale = self._loss_scale(step)

    @property
    def _series(self) -> int:
        """Which backward pass of the step this is. A spike is told from the same pass of earlier steps."""
        return min(self._passes, _MOST_SERIES)

    def _loss_scale(self, step: TapedStep) -> float:
        """The scale of a GradScaler that is in use, or else the loop's own. The step notes which it is."""
        scalers = [scaler for scaler in self._scalers if scale_of(scaler) is not None]
        step.has_scaler = bool(scalers)
        if scalers:
            return max(scaler.get_scale() for scaler in scalers)
        return step.tape.scale

    def _after_call(self) -> None:
        """Settle, if the loop's call that has just returned ran a backward pass. Most faults are caught here."""
        if self._backward_awaits_settle:
            self._backward_awaits_settle = False
            with self._own_work():
                self._monitor.end_observation()
                self._monitor.promote_pending_suspect()
            self._settle()

    # The update, and what follows it.

    def before_update(self, stepper: Any) -> None:
        """Copy the weights if a replay may still need them, and check gradients that the loop has edited."""
        self._settle_with_other_ranks()
        step, monitor = self.step, self._monitor
        if step is None:
            return
        if self._gradients:  # A hook steps within backward.
            self._check_losses(step)
        if monitor.suspects and not self.taper.is_outermost():
            monitor.copy_weights_of_suspects()  # The update is within a call that has yet to return.
        if not isinstance(stepper, torch.optim.Optimizer):
            return
        monitor.before_unguarded_update(step)
        if step.tape.has_edits and self.taper.is_outermost() and not _has_no_effect_now():
            with self._own_work():
                monitor.check_edited_gradients(step, stepper, step.tape.late_numbers)

    def after_update(self, stepped: list[Any]) -> None:
        """Check the new weights, and settle unless this is within a call of the loop's."""
        if self.step is None or _has_no_effect_now():
            return
        if stepped and not self._monitor.suspects:
            self.has_seen_update = True
            with self._own_work():
                self._monitor.check_update(self.step, stepped[-1], self._settings)
        if self.taper.is_outermost() or not self.taper.tape:
            self._settle()

    def start_tail(self) -> None:
        """End the tape, and record the tail if the step is a sample."""
        if self.step is None or not self.taper.is_outermost():
            return
        self._end_tape()
        if self.step is None:  # That has found a fault.
            return
        if self._monitor.sampler.is_due(self.step.number):
            self._stored.meet_modules(modules_here().modules())
        if self._monitor.observe_tail(self.step, lambda: self._settings):
            self._tail = Tail(self.finder.optimizers.weights(), None, self._stored)

    def stop(self) -> None:
        """End all that is open, and check the stored tensors if the step is due for a sample."""
        self._close_tail()
        self._end_tape()
        if self.step and self._monitor.sampler.is_due(self.step.number):
            with self._own_work():
                self._check_stored(self.step.number)
            self._leave_if_done()

    def _end_tape(self) -> None:
        if self.step and self.taper.tape:
            with self._own_work():
                self.losses.check_dropped_forward(self.step)
                self._monitor.end_observation()
                self._monitor.promote_pending_suspect()
            self.taper.end()
            self._settle()

    def _close_tail(self) -> None:
        if self._tail:
            self._tail.close()
            self._tail = None
            self._monitor.end_observation()

    def _check_stored(self, number: int) -> None:
        """Check the buffers, averages and optimizer states as they are after this step."""
        if self._monitor.fault is None and not _has_no_effect_now():
            self._monitor.note_stored(number, self._stored.spoilt(self.finder.optimizers), self._stored_at)
            self._stored_at = number

    # Steps without gradients, under `--inference`.

    def serve(self, call: Served) -> Any:
        """Tape the call, check its output, and settle."""
        monitor = self._monitor
        self._carried.next_step()
        step = self._new_step(self.finder.served)
        monitor.observe_forward(step, step.number, lambda: self._settings)
        self.taper.begin(step.tape)
        try:
            result = self.taper.served(call)
            monitor.check_output(step, result)
        except Exception:
            monitor.note_exception(step)
            raise
        finally:
            self.taper.end()
            monitor.end_observation()
            monitor.promote_pending_suspect()
            self._settle()
        return result

    def after_inner_call(self, output: Any) -> None:
        """Check an output within `generate`, which returns only tokens. The first call is enough for a sample."""
        assert self.step
        self._end_sample()
        self._monitor.check_output(self.step, output)

    # Settling.

    def _settle(self) -> None:
        """Have the monitor examine its suspects, unless their replays need the other ranks."""
        if not self._needs_other_ranks():
            with self._own_work():
                self._monitor.settle()
            self._leave_if_done()

    def _needs_other_ranks(self) -> bool:
        """Whether a replay has to wait until all ranks have gathered the weights of a sharded model."""
        return self._may_gather and self.step is not None and self.step.rewind.can_be_gathered()

    def _settle_with_other_ranks(self) -> None:
        """Settle for a sharded model. All ranks come here once before each update.

        If any has a suspect, they gather the weights, and then each works alone. If any has a fault, all stop watching.
        """
        step, monitor = self.step, self._monitor
        if not (step and self._passes and self._needs_other_ranks()):
            return
        self._passes = 0
        with self._own_work():
            if not ranks.on_any_rank(bool(monitor.suspects or monitor.fault)):
                return
            try:
                step.rewind.gather()
            except RuntimeError as refusal:
                step.tape.problem = str(refusal)
            for suspect in monitor.suspects:  # The weights have not changed since any of them.
                suspect.step.rewind.unsharded = step.rewind.unsharded
            monitor.settle()
            if ranks.on_any_rank(monitor.fault is not None):
                self._may_gather = False
                monitor.note_fault_elsewhere(step)
                monitor.settle()
        self._leave_if_done()

    def _leave_if_done(self) -> None:
        """Stop watching if the monitor needs no more steps."""
        if self._monitor.is_done and not self._needs_other_ranks():
            with self._own_work():
                self._monitor.end_observation()
            self.finder.give_up()
            self.taper.end()
            self.step = None
            self._when_done()

    @contextmanager
    def _own_work(self) -> Iterator[None]:
        """Hide the calls of the block from the finder and from the tape."""
        with self.finder.paused(), self.taper.without_tape():
            yield


def _has_no_effect_now() -> bool:
    """Whether the script's ops train nothing: they go into a CUDA graph, or its own `ax.capture` will undo them."""
    mode = top_dispatch_mode()
    is_undone = isinstance(mode, TransparentDispatchMode) and not isinstance(mode.undo, NoUndo)
    return is_undone or is_in_cuda_graph()


def _is_real(root: Any) -> bool:
    """Whether backward starts from a tensor of the loop's. Tracers and `torch.func` run the engine too."""
    if not isinstance(root, torch.Tensor) or torch.compiler.is_compiling() or are_transforms_active():
        return False
    return not isinstance(root, (FakeTensor, FunctionalTensor))


def _nodes(roots: Any) -> list[Any]:
    with torch_function_off():
        return nodes_behind(roots)
