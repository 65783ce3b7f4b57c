"""Runs an unchanged script, and finds one training step in it."""

from __future__ import annotations

import os
import runpy
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from ..autocast.kernels import AutocastKernels
from ..emulation import emulating
from ..internals.compat import C
from ..internals.hook_points import find, hook, hook_overrides
from .block import settings_for

MOST_MODULE_CALLS = 20_000


def run_as_main(script: str, arguments: list[str]) -> None:
    """As `python script arguments` would."""
    path = os.path.abspath(script)  # Its lines must still be found after it has changed the directory.
    before = sys.argv, sys.path[:]
    sys.argv, sys.path[0] = [path, *arguments], os.path.dirname(os.path.realpath(path))
    try:
        runpy.run_path(path, run_name="__main__")
    finally:
        sys.argv, sys.path[:] = before


@contextmanager
def following_rules(rules: str | None) -> Iterator[Callable[[], list[str]]]:
    """Have a whole script follow another device's rules, so that the chosen step meets the weights that it would.

    It gives a function that tells what the script has asked of that device so far, and did not get.
    """
    settings = settings_for(rules)
    if not settings.imitated:
        yield list
        return
    with emulating(settings.rules) as remarks, AutocastKernels(settings).installed():
        yield remarks.sentences


class StepFinder:
    """Calls `start` and `stop` at the two ends of one step, from outside any module and any backward pass.

    A step begins when, with gradients on, a trainable module is called or an autocast region opens.
    It ends, after a backward pass, with the optimizers' `step`, or with `update` where a GradScaler
    drives them. In a script with no optimizer it ends when the next one begins.

    `ended` counts the steps so far. `cut_short`: the chosen step was too long to be a step.
    """

    def __init__(self, chosen: int, start: Callable[[], None], stop: Callable[[], None]) -> None:
        self.ended, self.cut_short = 0, False
        self._chosen, self._start, self._stop = chosen, start, stop
        self._home = os.getpid(), threading.get_ident()
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._stepped: weakref.WeakSet[Any] = weakref.WeakSet()
        self._has_gradients = self._is_recording = self._is_done = self._is_scaling = False
        self._depth = self._module_calls = 0
        self._lasting, self._triggers = ExitStack(), ExitStack()

    @contextmanager
    def searching(self) -> Iterator[None]:
        """A step that is still open at the end is the caller's to close, within the block."""
        with self._lasting, self._triggers:
            hook(self._lasting, "torch.autograd._engine_run_backward")(self._run_engine)
            self._hook_optimizers()
            self._set_triggers()
            yield

    def give_up(self) -> None:
        self._is_done, self._is_recording = True, False
        self._triggers.close()

    def _is_ours(self) -> bool:
        """Data loaders' workers inherit the patches."""
        return not self._is_done and self._home == (os.getpid(), threading.get_ident())

    def _set_triggers(self) -> None:
        """Steps long before the chosen one run with the model untouched, and compiled if it is."""
        self._triggers.close()
        is_next = self.ended + 1 == self._chosen
        if is_next and not self._is_recording:  # No trigger fires within compiled code.
            self._triggers.enter_context(torch.compiler.set_stance("force_eager"))
        if is_next or self._is_recording or not self._optimizers:
            self._trigger("torch.nn.Module.__call__", lambda module: any(p.requires_grad for p in module.parameters()))
            self._trigger("torch.autocast.__enter__", lambda region: region._enabled or region.device != "cpu")

    def _trigger(self, target: str, counts: Callable[[Any], bool]) -> None:
        @hook(self._triggers, target)
        def hooked(stock: Any, thing: Any, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling() or not self._is_ours():
                return stock(thing, *args, **kwargs)
            self._module_calls += self._is_recording
            if self._depth == 0 and C._current_graph_task_id() == -1 and counts(thing) and self._on_forward():
                return find(target)(thing, *args, **kwargs)  # The patches have changed.
            self._depth += 1
            try:
                return stock(thing, *args, **kwargs)
            finally:
                self._depth -= 1

    @torch._disable_dynamo
    def _on_forward(self) -> bool:
        if self._has_gradients and not self._optimizers:
            self._end_step(is_whole=True)
        elif self._is_recording and (self.ended == self._chosen or self._module_calls > MOST_MODULE_CALLS):
            self.cut_short = self.ended < self._chosen
            self._finish()
        elif self.ended + 1 == self._chosen and not self._is_recording and torch.is_grad_enabled():
            self._triggers.close()
            self._stepped.clear()
            self._start()
            self._is_recording = True
            self._set_triggers()
        else:
            return False
        return True

    def _end_step(self, is_whole: bool) -> None:
        if self._has_gradients:
            self.ended, self._has_gradients = self.ended + 1, False
            if not self._is_recording:
                self._set_triggers()
        if self._is_recording and self.ended >= self._chosen and is_whole:
            self._finish()

    def _finish(self) -> None:
        self.give_up()
        self._stop()

    @torch._disable_dynamo
    def _run_engine(self, stock: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_ours() and (kwargs.get("accumulate_grad") or self._optimizers):
            self._has_gradients = True
        return stock(*args, **kwargs)

    def _hook_optimizers(self) -> None:
        """Torch's step hooks will not do: a recording adds its own, and they cannot change while they run."""
        kinds: set[type] = set()
        busy: list[None] = []  # One entry for each `step` that is running: they can nest.

        @torch._disable_dynamo
        def entered() -> None:
            busy.append(None)

        @torch._disable_dynamo
        def left(involved: tuple[Any, ...], ends_step: bool) -> None:
            busy.pop()
            # A scaler that skips the step has dealt with its optimizer too.
            self._stepped.update(thing for thing in involved if isinstance(thing, torch.optim.Optimizer))
            if ends_step and not busy and self._is_ours():
                self._end_step(is_whole=all(optimizer in self._stepped for optimizer in self._optimizers))

        def call(ends_step: Callable[[Any], bool], stock: Any, thing: Any, /, *args: Any, **kwargs: Any) -> Any:
            entered()
            try:
                result = stock(thing, *args, **kwargs)
            except BaseException:
                left((), False)
                raise
            left((thing, *args[:1]), ends_step(thing))
            return result

        @hook(self._lasting, "torch.optim.Optimizer.__init__")
        def init(stock: Any, optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
            stock(optimizer, *args, **kwargs)
            if self._is_ours():
                self._optimizers.add(optimizer)
                if type(optimizer) not in kinds:
                    kinds.add(type(optimizer))
                    hook(self._lasting, "torch.optim.Optimizer.step", on=type(optimizer))(partial(call, lambda _: True))
                if not self._is_recording:
                    self._set_triggers()

        hook_overrides(
            self._lasting, "torch.amp.GradScaler.step", partial(call, lambda scaler: not scaler.is_enabled())
        )
        hook_overrides(self._lasting, "torch.amp.GradScaler.update", partial(call, lambda _: True))
        hook_overrides(self._lasting, "torch.amp.GradScaler.scale", self._scale)

    def _scale(self, stock: Any, scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
        """In `scaler.scale(model(x))` the method is looked up before the recording starts, so look it up again."""
        if not self._is_recording or self._is_scaling:
            return stock(scaler, *args, **kwargs)
        self._is_scaling = True
        try:
            return scaler.scale(*args, **kwargs)
        finally:
            self._is_scaling = False
