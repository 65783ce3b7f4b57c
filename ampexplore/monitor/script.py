"""Finds the steps of an unchanged script."""

from __future__ import annotations

import inspect
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from types import FunctionType, MethodType
from typing import Any, NamedTuple, Protocol

import torch

from ..runtime.autocast.kernels import AutocastKernels
from ..runtime.emulation import emulating
from ..runtime.emulation.presence import known_missing
from ..runtime.internals.compat import C
from ..runtime.internals.hook_points import find, hook, hook_overrides, patched
from ..runtime.internals.ops import Args, Kwargs
from .finite_checks import scale_left_by
from .settings import imitation_for

MOST_MODULE_CALLS = 20_000


class Served(NamedTuple):
    """An outermost call of a model, or of its `generate`, without gradients."""

    callee: Callable[..., Any]
    args: Args
    kwargs: Kwargs

    def run(self) -> Any:
        return self.callee(*self.args, **self.kwargs)


class Listener(Protocol):
    def start(self) -> None:
        """A training step begins."""

    def stop(self) -> None:
        """It has ended."""

    def before_update(self, scale: float) -> None:
        """An optimizer or a scaler is about to step, on gradients that are still multiplied by `scale`."""

    def serve(self, call: Served) -> Any:
        """Make a call that is a step by itself."""

    def after_inner_call(self, output: Any) -> None:
        """Within such a call of `generate`, the model has returned."""


def hook_compile(stack: ExitStack, through: Callable[..., Any]) -> None:
    """Each function that is compiled from now on is called through this one, as its first argument."""

    @hook(stack, "torch.compile")
    def compile(stock: Any, /, *args: Any, **kwargs: Any) -> Any:
        function = stock(*args, **kwargs)
        if not isinstance(function, FunctionType) or not (args or "model" in kwargs):
            return function
        return wraps(function)(lambda *args, **kwargs: through(function, *args, **kwargs))


@contextmanager
def following_rules(rules: str | None) -> Iterator[Callable[[], list[str]]]:
    """Have a whole script follow another device's rules, so that the chosen step meets the weights that it would.

    It gives a function that tells what the script has asked of that device so far, and did not get.
    """
    settings = imitation_for(rules)
    if settings is None:
        yield list
        return
    with known_missing(settings.rules), emulating(settings.rules) as remarks, AutocastKernels(settings).installed():
        yield remarks.sentences


class StepFinder:
    """Tells a listener of the two ends of the `chosen` step, or of every step, from outside any module or backward.

    A step begins when, with gradients on, a trainable module is called or an autocast region opens.
    It ends, after a backward pass, with the optimizers' `step`, or with `update` where a GradScaler
    drives them. In a script with no optimizer it ends when the next one begins.

    Until then, an outermost call of a model without gradients is `served`. With `inference`, only those are steps.

    `ended` counts the training steps so far. `cut_short`: the chosen step was too long to be a step.
    """

    def __init__(self, chosen: int | None, listener: Listener, inference: bool) -> None:
        self.ended, self.served, self.cut_short = 0, 0, False
        self._chosen, self._listener, self._inference = chosen, listener, inference
        self._pid = os.getpid()
        self._thread: int | None = None  # While a step or a call is open, other threads do not count.
        self._is_paused = self._is_serving = False
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._stepped: weakref.WeakSet[Any] = weakref.WeakSet()
        self._has_gradients = self._is_recording = self._is_done = self._has_triggers = self._is_looking_up = False
        self._depth = self._module_calls = 0
        self._lasting, self._triggers = ExitStack(), ExitStack()

    @contextmanager
    def searching(self) -> Iterator[None]:
        """A step that is still open at the end is the caller's to close, within the block."""
        with self._lasting, self._triggers:
            hook(self._lasting, "torch.autograd._engine_run_backward")(self._run_engine)
            self._hook_optimizers()
            self._hook_generate()
            if self._chosen is None:
                hook_compile(self._lasting, self._call_compiled)
            self._set_triggers()
            yield

    @property
    def has_optimizers(self) -> bool:
        return bool(self._optimizers)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Around runs of our own."""
        before, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = before

    def give_up(self) -> None:
        self._is_done, self._is_recording = True, False
        self._triggers.close()

    def _is_ours(self) -> bool:
        """Data loaders' workers inherit the patches."""
        is_here = self._pid == os.getpid() and self._thread in (None, threading.get_ident())
        return is_here and not (self._is_done or self._is_paused)

    def _set_triggers(self) -> None:
        """Steps long before the chosen one run with the model untouched, and compiled if it is."""
        if self._chosen is None and self._has_triggers:
            return  # New ones would have dynamo compile again.
        self._triggers.close()
        is_next, self._has_triggers = self.ended + 1 == self._chosen and not self._inference, True
        if is_next and not self._is_recording:  # No trigger fires within compiled code.
            self._triggers.enter_context(torch.compiler.set_stance("force_eager"))
        if is_next or self._is_recording or not self._optimizers or self._inference:
            self._trigger("torch.nn.Module.__call__", _is_trainable)
            self._trigger("torch.autocast.__enter__", lambda region: region._enabled or region.device != "cpu")
            if is_next and not self._is_recording:  # Only the region that starts the recording has the old method.
                hook(self._triggers, "torch.autocast.__exit__")(partial(self._look_up_again, "__exit__"))

    def _trigger(self, target: str, counts: Callable[[Any], bool]) -> None:
        @hook(self._triggers, target)
        def hooked(stock: Any, thing: Any, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling() or not self._is_ours():
                return stock(thing, *args, **kwargs)
            self._module_calls += self._is_recording
            if self._depth == 0 and C._current_graph_task_id() == -1:
                if isinstance(thing, torch.nn.Module) and not torch.is_grad_enabled() and self._serves(thing):
                    return self._serve(Served(thing, args, kwargs))
                if not self._inference and counts(thing) and self._on_forward():
                    return find(target)(thing, *args, **kwargs)  # The patches have changed.
            with self._inside():
                result = stock(thing, *args, **kwargs)
            if self._is_serving and self._depth == 1 and isinstance(thing, torch.nn.Module):
                self._listener.after_inner_call(result)
            return result

    @contextmanager
    def _inside(self) -> Iterator[None]:
        before, self._thread, self._depth = self._thread, threading.get_ident(), self._depth + 1
        try:
            yield
        finally:
            self._depth -= 1
            self._thread = self._thread if self._is_recording else before

    def _call_compiled(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """No trigger fires within it."""
        if torch.compiler.is_dynamo_compiling() or not self._is_ours() or self._depth:
            return function(*args, **kwargs)
        if self._inference and not torch.is_grad_enabled():
            return self._serve(Served(function, args, kwargs))
        if not self._inference and C._current_graph_task_id() == -1:
            self._on_forward()
        with self._inside():
            return function(*args, **kwargs)

    def _serves(self, model: torch.nn.Module) -> bool:
        may_count = self._inference or not (self._chosen is None or self.ended or self._is_recording)
        return may_count and next(model.parameters(), None) is not None

    @torch._disable_dynamo(recursive=False)
    def _serve(self, call: Served) -> Any:
        self.served += 1
        with self._inside():
            if self._chosen not in (None, self.served):
                return call.run()
            try:
                self._is_serving = True
                return self._listener.serve(call)
            finally:
                self._is_serving = False

    def _hook_generate(self) -> None:
        kinds: set[type] = set()

        def generate(stock: Any, model: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if not self._is_ours() or self._depth or not self._serves(model):
                return stock(model, *args, **kwargs)
            return self._serve(Served(MethodType(stock, model), args, kwargs))

        @hook(self._lasting, "torch.nn.Module.__init__")
        def init(stock: Any, module: Any, /, *args: Any, **kwargs: Any) -> None:
            stock(module, *args, **kwargs)
            if not torch.compiler.is_dynamo_compiling() and (kind := type(module)) not in kinds:
                kinds.add(kind)
                if isinstance(method := inspect.getattr_static(kind, "generate", None), FunctionType):
                    hooked = wraps(method)(lambda *args, **kwargs: generate(method, *args, **kwargs))
                    self._lasting.enter_context(patched(kind, "generate", hooked))

    @torch._disable_dynamo
    def _on_forward(self) -> bool:
        if self._has_gradients and not self._optimizers:
            self._end_step(is_whole=True)
        elif self._chosen is None:
            if not self._is_recording and torch.is_grad_enabled():
                self._is_recording, self._thread = True, threading.get_ident()
                self._listener.start()
            return False
        elif self._is_recording and (self.ended == self._chosen or self._module_calls > MOST_MODULE_CALLS):
            self.cut_short = self.ended < self._chosen
            self._finish()
        elif self.ended + 1 == self._chosen and not self._is_recording and torch.is_grad_enabled():
            self._triggers.close()
            self._stepped.clear()
            self._listener.start()
            self._is_recording, self._thread = True, threading.get_ident()
            self._set_triggers()
        else:
            return False
        return True

    def _end_step(self, is_whole: bool) -> None:
        if self._has_gradients:
            self.ended, self._has_gradients = self.ended + 1, False
            if self._chosen is None and self._is_recording:
                self._is_recording, self._thread = False, None
                self._listener.stop()
            if not self._is_recording:
                self._set_triggers()
        if self._is_recording and self._chosen and self.ended >= self._chosen and is_whole:
            self._finish()

    def _finish(self) -> None:
        self.give_up()
        self._listener.stop()

    @torch._disable_dynamo
    def _run_engine(self, stock: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_ours() and not self._inference and (kwargs.get("accumulate_grad") or self._optimizers):
            self._has_gradients = True
        return stock(*args, **kwargs)

    def _hook_optimizers(self) -> None:
        """Torch's step hooks will not do: a recording adds its own, and they cannot change while they run."""
        kinds: set[type] = set()
        busy: list[None] = []  # One entry for each `step` that is running: they can nest.

        @torch._disable_dynamo
        def entered(thing: Any, has_closure: bool) -> None:
            if busy or self._inference or not self._is_ours():
                pass
            elif has_closure:  # Its forward and backward are still to come.
                self._on_forward()
            elif self._chosen is None:
                self._listener.before_update(scale_left_by(thing))
            busy.append(None)

        @torch._disable_dynamo
        def left(involved: tuple[Any, ...], ends_step: bool) -> None:
            busy.pop()
            # A scaler that skips the step has dealt with its optimizer too.
            self._stepped.update(thing for thing in involved if isinstance(thing, torch.optim.Optimizer))
            if ends_step and not busy and self._is_ours():
                self._end_step(is_whole=all(optimizer in self._stepped for optimizer in self._optimizers))

        def call(ends_step: Callable[[Any], bool], stock: Any, thing: Any, /, *args: Any, **kwargs: Any) -> Any:
            entered(thing, any(map(callable, (*args, *kwargs.values()))))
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
        if self._chosen:
            hook_overrides(self._lasting, "torch.amp.GradScaler.scale", partial(self._look_up_again, "scale"))

    def _look_up_again(self, name: str, stock: Any, thing: Any, /, *args: Any, **kwargs: Any) -> Any:
        """In `scaler.scale(model(x))` and in `with autocast()`, a method is looked up before the recording starts."""
        if torch.compiler.is_dynamo_compiling() or not self._is_recording or self._is_looking_up:
            return stock(thing, *args, **kwargs)
        self._is_looking_up = True
        try:
            return getattr(thing, name)(*args, **kwargs)
        finally:
            self._is_looking_up = False


def _is_trainable(module: torch.nn.Module) -> bool:
    with C.DisableTorchFunction():  # A tape would take these reads for calls of the script's.
        return any(parameter.requires_grad for parameter in module.parameters())
