"""Finds the steps of an unchanged script, from its calls of modules, autocast regions, backward and optimizers."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from enum import Enum, auto
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import nn

from ..runtime.internals.amp import is_enabled
from ..runtime.internals.autograd import in_backward
from ..runtime.internals.compiler import uncompiled
from ..runtime.internals.hook_points import hook
from ..runtime.internals.lookup import find
from ..runtime.internals.modes import torch_function_off
from .building import follow_building
from .late_start import LateStart
from .optimizers import Optimizers, has_weights
from .step_listener import Listener
from .whole_calls import Served, before_compiled_code, hook_compile, hook_generate

MOST_MODULE_CALLS = 20_000


class _Phase(Enum):
    """Where the script is, as far as the listener has been told. A step goes through the first four in order."""

    OUTSIDE = auto()  # Before the first step, between two, or in one that was not chosen.
    BEFORE_UPDATE = auto()  # Forward and backward passes, of any number of micro-batches.
    AMONG_UPDATES = auto()  # Some optimizer has stepped, and another may yet.
    TAIL = auto()  # All have stepped.
    DONE = auto()  # The listener wants to hear no more.


class StepFinder:
    """Tells a listener of the parts of the `chosen` step, as for `--step`, or with None of all, as for `--watch`.

    - A step *begins* when, with gradients on, a trainable module is called or an autocast region opens, or else with
      its backward pass.
    - It is *counted* when, after a backward pass, an optimizer steps, a GradScaler updates, or the loop drops gradients
      that are not finite. `counted` is their number.
    - It *ends* at the next call of a model after that, with or without gradients. In a script with no optimizer, it is
      counted and ends when the next one begins.

    An outermost call of a model without gradients can be a step by itself, and `served` counts those. With `inference`
    there are no other steps. Without it, such calls count only for a chosen step, until training begins.

    `cut_short`: the chosen step was ended because it was too long to be a step.
    """

    def __init__(self, chosen: int | None, listener: Listener, inference: bool) -> None:
        self.counted = 0
        self.served = 0
        self.cut_short = False
        self.optimizers = Optimizers(self)
        self._chosen = chosen
        self._listener = listener
        self._inference = inference
        self._phase = _Phase.OUTSIDE
        self._has_gradients = False  # A backward pass has run since the last step was counted.
        self._module_calls = 0  # In the chosen step.
        # Which calls are the script's own outermost ones.
        self._pid = os.getpid()
        self._thread: int | None = None  # While a step or a call is open, other threads do not count.
        self._depth = 0
        self._is_paused = False
        self._is_serving = False
        # The patches: those for the whole script, and the triggers, which tell of each call of a module or region.
        self._lasting = ExitStack()
        self._triggers = ExitStack()
        self._has_triggers = False
        self._late_start = LateStart(self._begin_late, lambda: self._is_open)

    @contextmanager
    def searching(self) -> Iterator[None]:
        """Patch torch for the block. A step that is still open at its end is the caller's to close, within it."""
        with self._lasting, self._triggers:
            hook(self._lasting, "torch.autograd._engine_run_backward")(self._run_engine)
            self.optimizers.hook(self._lasting)
            hook_generate(self._lasting, self._call_generate)
            self._building = follow_building(self._lasting)
            if self._chosen is None:
                hook_compile(self._lasting, self._call_compiled)
            else:
                self._late_start.hook_scalers(self._lasting)
            self._set_triggers()
            yield

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Take no call of the block for the script's. This goes around runs of our own."""
        before, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = before

    def give_up(self) -> None:
        """Tell the listener nothing more, and let modules run unpatched."""
        self._phase = _Phase.DONE
        self._triggers.close()

    @property
    def is_updated(self) -> bool:
        """Whether the open step has been counted."""
        return self._is_past_update and not self._has_gradients

    @property
    def reached(self) -> int:
        """How many steps have run a backward pass: those that were counted, and one that may still await its update."""
        return self.counted + self._has_gradients

    @property
    def _is_open(self) -> bool:
        return self._phase not in (_Phase.OUTSIDE, _Phase.DONE)

    @property
    def _is_past_update(self) -> bool:
        return self._phase in (_Phase.AMONG_UPDATES, _Phase.TAIL)

    # The course of a step: forward, backward, update.

    @uncompiled
    def _on_forward(self, trains: bool, model: Any = None) -> bool:
        """End and begin steps as a model is about to be called, or with None a region to open.

        `trains`: with gradients on, this call can begin a step. True if the patches of torch may have changed.
        """
        begins_step = trains and torch.is_grad_enabled()
        has_changed = False
        if begins_step and self._has_gradients and not self.optimizers:  # Nothing else would tell of its update.
            self._count_step()
            if self._is_open:
                self._phase = _Phase.TAIL
            has_changed = True
        self.cut_short = self._phase is _Phase.BEFORE_UPDATE and self._module_calls > MOST_MODULE_CALLS
        ends_step = self._is_past_update and (begins_step or model is not None)
        if ends_step or self.cut_short:
            self._end()
            has_changed = True
        is_wanted = self._chosen in (None, self.counted + 1)
        if begins_step and is_wanted and self._phase is _Phase.OUTSIDE:
            self._begin()
            has_changed = True
        if has_changed:
            return True  # The call is made anew, and the listener hears of it then.
        return self._phase is _Phase.BEFORE_UPDATE and self._listener.before_call(model)

    def _begin_late(self) -> bool:
        """Begin the chosen step at its loss. A loop may run its model with gradients only within backward."""
        if self._inference or self._is_open or self._has_gradients:
            return False
        return self.is_ours() and self._is_outermost() and self._on_forward(trains=True)

    @uncompiled
    def _run_engine(self, stock: Any, roots: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Note that the step has gradients, and have the listener run the backward pass."""
        run = partial(stock, roots, *args, **kwargs)
        if self._inference or self._is_paused or self._pid != os.getpid():
            return run()
        is_nested = in_backward()  # Such a pass is ours even on a thread of the engine's.
        if not is_nested and not self.is_ours():
            return run()
        accumulates = bool(kwargs.get("accumulate_grad"))
        if not is_nested and (accumulates or self.optimizers):
            self.optimizers.find_wrappers()
            if accumulates and self._chosen is None and self._phase is _Phase.OUTSIDE:
                self._begin()
            self._has_gradients = True
        if not self._is_open:
            return run()
        return self._listener.backward(run, roots, accumulates)

    def before_update(self, stepper: Any, has_closure: bool) -> None:
        """`Optimizers` tells that an optimizer or a scaler is about to step."""
        if self._inference:
            return
        if has_closure:  # Its forward and backward are still to come.
            self._on_forward(trains=True)
        elif self._is_open:
            self._listener.before_update(stepper)

    def after_update(self, stepped: list[Any], ends_step: bool) -> None:
        """`Optimizers` tells that it has returned. Count the step, and go on to its tail once all have stepped."""
        if self._is_open:
            self._listener.after_update(stepped)
        if not ends_step or self._phase is _Phase.DONE:
            return
        if self._has_gradients:
            self._count_step()
            if self._phase is _Phase.BEFORE_UPDATE:
                self._phase = _Phase.AMONG_UPDATES
        if self._phase is _Phase.AMONG_UPDATES and self.optimizers.have_all_stepped():
            self._phase = _Phase.TAIL
            if threading.current_thread() is threading.main_thread():
                self._listener.start_tail()
            else:  # A recording must end on its own thread, and this one may never call a model again.
                self._end()

    def _begin(self) -> None:
        self._building.close()
        self.optimizers.begin_step()
        if self._chosen:
            self._triggers.close()  # They are set again below, so that they lie outside the recording's patches.
        self._phase = _Phase.BEFORE_UPDATE
        self._thread = threading.get_ident()
        self._listener.start()
        self._set_triggers()

    def _count_step(self) -> None:
        self.counted += 1
        self._has_gradients = False
        if not self._is_open:
            self._set_triggers()

    def _end(self) -> None:
        self._phase = _Phase.OUTSIDE
        self._thread = None
        if self._chosen:
            self.give_up()
        self._listener.stop()

    def _end_tail(self) -> None:
        if self.is_ours() and self._is_outermost() and self._phase is _Phase.TAIL:
            self._end()

    # What else `Optimizers` asks and tells.

    def is_ours(self) -> bool:
        """Whether a call that is made now is the script's, and still of interest. Loaders' workers inherit patches."""
        is_here = self._pid == os.getpid() and self._thread in (None, threading.get_ident())
        return is_here and self._phase is not _Phase.DONE and not self._is_paused

    def has_gradients(self) -> bool:
        return self._has_gradients

    def on_new_optimizer(self) -> None:
        if not self._is_open:
            self._set_triggers()

    # The triggers.

    def _set_triggers(self) -> None:
        """Patch the calls of modules and regions, if they matter in this part of the script."""
        if self._phase is _Phase.DONE:
            return
        if self._chosen is not None:
            self._set_triggers_for_chosen()
        elif not self._has_triggers:  # They are set once, since new ones would have dynamo compile again.
            self._has_triggers = True
            self._trigger_on_calls()

    def _set_triggers_for_chosen(self) -> None:
        """Steps long before the chosen one are counted by their updates. They run untouched, and compiled if so."""
        self._triggers.close()
        is_next = self.counted + 1 == self._chosen and not (self._inference or self._is_open)
        if is_next:
            self._triggers.enter_context(torch.compiler.set_stance("force_eager"))  # No trigger fires in compiled code.
            self._late_start.hook_next_step(self._triggers)
        is_counted_by_calls = self._inference or not self.optimizers
        if is_next or self._is_open or is_counted_by_calls:
            self._trigger_on_calls()
        if self._is_open:
            before_compiled_code(self._triggers, self._end_tail)

    def _trigger_on_calls(self) -> None:
        self._trigger("torch.nn.Module.__call__")
        self._trigger("torch.autocast.__enter__")

    def _trigger(self, target: str) -> None:
        @hook(self._triggers, target)
        def hooked(stock: Any, thing: Any, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling() or not self.is_ours():
                return stock(thing, *args, **kwargs)
            is_module = isinstance(thing, nn.Module)
            if self._chosen and self._is_open:
                self._module_calls += 1
            if self._is_outermost():
                if is_module and not torch.is_grad_enabled() and self._serves(thing):
                    return self._serve(Served(thing, args, kwargs))
                if not self._inference and self._on_call(thing):
                    return find(target)(thing, *args, **kwargs)  # Once more, through the new patches.
            with self._inside():
                result = stock(thing, *args, **kwargs)
            if self._is_serving and self._depth == 1 and is_module:
                self._listener.after_inner_call(result)
            return result

    def _on_call(self, thing: Any) -> bool:
        """Go on to `_on_forward`, unless this is a module without weights or a region that is off."""
        if isinstance(thing, nn.Module):
            return has_weights(thing) and self._on_forward(_is_trainable(thing), thing)
        may_be_meant_on = thing.device != "cpu"  # Torch turns a region off where its device is missing.
        return (is_enabled(thing) or may_be_meant_on) and self._on_forward(trains=True)

    def _call_compiled(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Take a compiled function for a model, since no trigger fires within it."""
        if torch.compiler.is_dynamo_compiling() or not self.is_ours() or self._depth:
            return function(*args, **kwargs)
        if self._inference and not torch.is_grad_enabled():
            return self._serve(Served(function, args, kwargs))
        if not self._inference and self._is_outermost() and self._on_forward(True, function):
            self._on_forward(True, function)  # As a trigger comes a second time, once the step has begun.
        with self._inside():
            return function(*args, **kwargs)

    def _is_outermost(self) -> bool:
        return self._depth == 0 and not in_backward()

    @contextmanager
    def _inside(self) -> Iterator[None]:
        """Around a call of a model: calls within it are not outermost, and those of other threads do not count."""
        thread_before = self._thread
        self._thread = threading.get_ident()
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
            if not self._is_open:
                self._thread = thread_before

    # Steps without gradients.

    def _serves(self, model: nn.Module) -> bool:
        """Whether an outermost call of this model without gradients is a step."""
        may_never_train = self._chosen is not None and not self.counted and not self._is_open
        return (self._inference or may_never_train) and has_weights(model)

    @uncompiled(recursive=False)
    def _serve(self, call: Served) -> Any:
        """Count such a call and make it, through the listener if it is wanted."""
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

    def _call_generate(self, method: Callable[..., Any], model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Take a whole `generate` for one step, however often it calls its model."""
        if not self.is_ours() or self._depth or not self._serves(model):
            return method(model, *args, **kwargs)
        return self._serve(Served(MethodType(method, model), args, kwargs))


def _is_trainable(module: nn.Module) -> bool:
    with torch_function_off():  # A tape would take these reads for calls of the script's.
        return any(parameter.requires_grad for parameter in module.parameters())
