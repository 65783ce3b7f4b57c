"""Finds the steps of an unchanged script."""

from __future__ import annotations

import inspect
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from enum import Enum, auto
from functools import partial, wraps
from types import FunctionType, MethodType
from typing import Any

import torch

from ..runtime.internals.amp import is_enabled
from ..runtime.internals.autograd import in_backward
from ..runtime.internals.compiler import uncompiled
from ..runtime.internals.hook_points import hook, hook_overrides, patched
from ..runtime.internals.lookup import find
from ..runtime.internals.modes import torch_function_off
from .building import follow_building
from .optimizers import Optimizers
from .whole_calls import Served, before_compiled_code, hook_compile

MOST_MODULE_CALLS = 20_000


class Listener:
    """What a `StepFinder` tells. It calls these from outside any module or backward, unless they say otherwise."""

    def start(self) -> None:
        """A training step begins."""

    def before_call(self, model: Any) -> bool:
        """Within the step, a model is about to be called, or with None a region to open. True if this patches torch."""
        return False

    def backward(self, run: Callable[[], Any], roots: Any, accumulates: bool) -> Any:
        """Run the autograd engine. This may be within a module, or within another backward pass."""
        return run()

    def before_update(self, stepper: Any) -> None:
        """An optimizer or a scaler is about to step."""

    def after_update(self, stepped: list[Any]) -> None:
        """It has returned, and these optimizers have stepped."""

    def start_tail(self) -> None:
        """Every optimizer has had its turn. What follows, up to the next call of a model, still belongs to the step."""

    def stop(self) -> None:
        """The step has ended."""

    def serve(self, call: Served) -> Any:
        """Make a call that is a step by itself."""
        return call.run()

    def after_inner_call(self, output: Any) -> None:
        """Within such a call of `generate`, the model has returned."""


class _ScriptPosition(Enum):
    """Where the script is, as far as the listener has been told."""

    OUTSIDE = auto()
    BEFORE_UPDATE = auto()
    AMONG_UPDATES = auto()  # Some optimizer has stepped, and another may yet.
    TAIL = auto()
    DONE = auto()


class StepFinder:
    """Tells a listener of the parts of the `chosen` step, or of every step.

    A step begins when, with gradients on, a trainable module is called or an autocast region opens, or else with its
    backward pass. It is counted when, after a backward pass, an optimizer steps, a GradScaler updates, or the loop
    drops gradients that are not finite. It ends at the next call of a model, with or without gradients. In a script
    with no optimizer, it is counted and ends when the next one begins.

    Until then, an outermost call of a model without gradients is `served`. With `inference`, only those are steps.

    `ended` counts the training steps so far. `cut_short`: the chosen step was too long to be a step.
    """

    def __init__(self, chosen: int | None, listener: Listener, inference: bool) -> None:
        self.ended, self.served, self.cut_short = 0, 0, False
        self.optimizers = Optimizers(self)
        self._chosen, self._listener, self._inference = chosen, listener, inference
        self._pid = os.getpid()
        self._thread: int | None = None  # While a step or a call is open, other threads do not count.
        self._part = _ScriptPosition.OUTSIDE
        self._has_gradients = False
        self._is_paused = self._is_serving = self._is_looking_up = self._has_triggers = False
        self._depth = self._module_calls = 0
        self._lasting, self._triggers = ExitStack(), ExitStack()

    @contextmanager
    def searching(self) -> Iterator[None]:
        """A step that is still open at the end is the caller's to close, within the block."""
        with self._lasting, self._triggers:
            hook(self._lasting, "torch.autograd._engine_run_backward")(self._run_engine)
            self.optimizers.hook(self._lasting)
            self._hook_generate()
            self._building = follow_building(self._lasting)
            if self._chosen is None:
                hook_compile(self._lasting, self._call_compiled)
            else:
                hook_overrides(self._lasting, "torch.amp.GradScaler.scale", self._scale)
            self._set_triggers()
            yield

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Around runs of our own."""
        before, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = before

    def give_up(self) -> None:
        self._part = _ScriptPosition.DONE
        self._triggers.close()

    @property
    def is_updated(self) -> bool:
        """Whether the open step has been counted."""
        return self._part in (_ScriptPosition.AMONG_UPDATES, _ScriptPosition.TAIL) and not self._has_gradients

    @property
    def _is_open(self) -> bool:
        return self._part not in (_ScriptPosition.OUTSIDE, _ScriptPosition.DONE)

    # What `Optimizers` asks and tells.

    def is_ours(self) -> bool:
        """Data loaders' workers inherit the patches."""
        is_here = self._pid == os.getpid() and self._thread in (None, threading.get_ident())
        return is_here and self._part is not _ScriptPosition.DONE and not self._is_paused

    def has_gradients(self) -> bool:
        return self._has_gradients

    def on_new_optimizer(self) -> None:
        if not self._is_open:
            self._set_triggers()

    def before_update(self, stepper: Any, has_closure: bool) -> None:
        if self._inference:
            return
        if has_closure:  # Its forward and backward are still to come.
            self._on_forward(begins_step=True)
        elif self._is_open:
            self._listener.before_update(stepper)

    def after_update(self, stepped: list[Any], ends_step: bool) -> None:
        if self._is_open:
            self._listener.after_update(stepped)
        if not ends_step or self._part is _ScriptPosition.DONE:
            return
        if self._has_gradients:
            self._count_step()
            if self._part is _ScriptPosition.BEFORE_UPDATE:
                self._part = _ScriptPosition.AMONG_UPDATES
        if self._part is _ScriptPosition.AMONG_UPDATES and self.optimizers.have_all_stepped():
            self._part = _ScriptPosition.TAIL
            if threading.current_thread() is threading.main_thread():
                self._listener.start_tail()
            else:  # A recording must end on its own thread, and this one may never call a model again.
                self._end()

    # The two ends of a step.

    def _count_step(self) -> None:
        self.ended, self._has_gradients = self.ended + 1, False
        if not self._is_open:
            self._set_triggers()

    @uncompiled
    def _on_forward(self, begins_step: bool, model: Any = None) -> bool:
        """A model is about to be called, or a region to open. True if the patches of torch may have changed."""
        begins_step = begins_step and torch.is_grad_enabled()
        has_changed = False
        if begins_step and self._has_gradients and not self.optimizers:
            self._count_step()
            has_changed = True
            if self._is_open:
                self._part = _ScriptPosition.TAIL
        self.cut_short = self._module_calls > MOST_MODULE_CALLS and self._part is _ScriptPosition.BEFORE_UPDATE
        if self.cut_short or (
            self._part in (_ScriptPosition.AMONG_UPDATES, _ScriptPosition.TAIL) and (begins_step or model is not None)
        ):
            self._end()
            has_changed = True
        if self._part is _ScriptPosition.OUTSIDE and begins_step and self._chosen in (None, self.ended + 1):
            self._begin()
            has_changed = True
        if self._part is _ScriptPosition.BEFORE_UPDATE and not has_changed:
            has_changed = self._listener.before_call(model)
        return has_changed

    def _begin(self) -> None:
        self._building.close()
        self.optimizers.begin_step()
        if self._chosen:
            self._triggers.close()  # Ours must be outside the recording's.
        self._part, self._thread = _ScriptPosition.BEFORE_UPDATE, threading.get_ident()
        self._listener.start()
        self._set_triggers()

    def _end(self) -> None:
        self._part, self._thread = _ScriptPosition.OUTSIDE, None
        if self._chosen:
            self.give_up()
        self._listener.stop()

    def _set_triggers(self) -> None:
        """Steps long before the chosen one run with the model untouched, and compiled if it is."""
        if self._part is _ScriptPosition.DONE or (self._chosen is None and self._has_triggers):
            return  # New ones would have dynamo compile again.
        self._triggers.close()
        self._has_triggers = True
        is_next = self.ended + 1 == self._chosen and not (self._inference or self._is_open)
        if is_next:  # No trigger fires within compiled code.
            self._triggers.enter_context(torch.compiler.set_stance("force_eager"))
            hook(self._triggers, "torch.Tensor.backward")(self._before_backward)
        if is_next or self._is_open or self._chosen is None or not self.optimizers or self._inference:
            self._trigger("torch.nn.Module.__call__")
            self._trigger("torch.autocast.__enter__")
        if self._chosen and self._is_open:
            before_compiled_code(self._triggers, self._end_tail)
        elif is_next:  # Only the region that starts the recording has the old method.
            hook(self._triggers, "torch.autocast.__exit__")(partial(self._look_up_again, "__exit__"))

    def _trigger(self, target: str) -> None:
        @hook(self._triggers, target)
        def hooked(stock: Any, thing: Any, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling() or not self.is_ours():
                return stock(thing, *args, **kwargs)
            is_module = isinstance(thing, torch.nn.Module)
            self._module_calls += bool(self._chosen) and self._is_open
            if self._is_outermost():
                if is_module and not torch.is_grad_enabled() and self._serves(thing):
                    return self._serve(Served(thing, args, kwargs))
                if not self._inference and self._on_call(thing):
                    return find(target)(thing, *args, **kwargs)
            with self._inside():
                result = stock(thing, *args, **kwargs)
            if self._is_serving and self._depth == 1 and is_module:
                self._listener.after_inner_call(result)
            return result

    def _on_call(self, thing: Any) -> bool:
        if not isinstance(thing, torch.nn.Module):
            return (is_enabled(thing) or thing.device != "cpu") and self._on_forward(begins_step=True)
        if next(thing.parameters(), None) is None:
            return False
        return self._on_forward(_is_trainable(thing), thing)

    def _is_outermost(self) -> bool:
        return self._depth == 0 and not in_backward()

    def _end_tail(self) -> None:
        if self.is_ours() and self._is_outermost() and self._part is _ScriptPosition.TAIL:
            self._end()

    def _before_backward(self, stock: Any, loss: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._begins_late():
            return loss.backward(*args, **kwargs)
        return stock(loss, *args, **kwargs)

    def _scale(self, stock: Any, scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._begins_late()
        return self._look_up_again("scale", stock, scaler, *args, **kwargs)

    def _begins_late(self) -> bool:
        """A loop may run its model without gradients, and only within backward with them."""
        if torch.compiler.is_dynamo_compiling() or self._inference or self._is_open or self._has_gradients:
            return False
        return self.is_ours() and self._is_outermost() and self._on_forward(begins_step=True)

    def _look_up_again(self, name: str, stock: Any, thing: Any, /, *args: Any, **kwargs: Any) -> Any:
        """In `scaler.scale(model(x))` and in `with autocast()`, a method is looked up before the recording starts."""
        if torch.compiler.is_dynamo_compiling() or not self._is_open or self._is_looking_up:
            return stock(thing, *args, **kwargs)
        self._is_looking_up = True
        try:
            return getattr(thing, name)(*args, **kwargs)
        finally:
            self._is_looking_up = False

    @contextmanager
    def _inside(self) -> Iterator[None]:
        before, self._thread, self._depth = self._thread, threading.get_ident(), self._depth + 1
        try:
            yield
        finally:
            self._depth -= 1
            self._thread = self._thread if self._is_open else before

    def _call_compiled(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """No trigger fires within it."""
        if torch.compiler.is_dynamo_compiling() or not self.is_ours() or self._depth:
            return function(*args, **kwargs)
        if self._inference and not torch.is_grad_enabled():
            return self._serve(Served(function, args, kwargs))
        if not self._inference and self._is_outermost() and self._on_forward(True, function):
            self._on_forward(True, function)  # A trigger comes a second time too, once the step has begun.
        with self._inside():
            return function(*args, **kwargs)

    @uncompiled
    def _run_engine(self, stock: Any, roots: Any, /, *args: Any, **kwargs: Any) -> Any:
        run, accumulates = partial(stock, roots, *args, **kwargs), bool(kwargs.get("accumulate_grad"))
        is_nested = in_backward()  # It may be on a thread of the engine's.
        if self._inference or self._is_paused or self._pid != os.getpid() or not (is_nested or self.is_ours()):
            return run()
        if not is_nested and (accumulates or self.optimizers):
            self.optimizers.find_wrappers()
            if accumulates and self._chosen is None and self._part is _ScriptPosition.OUTSIDE:
                self._begin()
            self._has_gradients = True
        return self._listener.backward(run, roots, accumulates) if self._is_open else run()

    # Steps without gradients.

    def _serves(self, model: torch.nn.Module) -> bool:
        may_count = self._inference or not (self._chosen is None or self.ended or self._is_open)
        return may_count and next(model.parameters(), None) is not None

    @uncompiled(recursive=False)
    def _serve(self, call: Served) -> Any:
        self._building.close()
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
            if not self.is_ours() or self._depth or not self._serves(model):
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


def _is_trainable(module: torch.nn.Module) -> bool:
    with torch_function_off():  # A tape would take these reads for calls of the script's.
        return any(parameter.requires_grad for parameter in module.parameters())
