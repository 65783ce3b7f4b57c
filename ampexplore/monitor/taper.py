"""Writes the outermost calls of the user's loop onto a tape. Within a module or an optimizer, nothing is observed."""

from __future__ import annotations

import inspect
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, get_args

import torch
from torch import nn
from torch.optim import optimizer as optimizers
from torch.overrides import TorchFunctionMode

from ..recorder.eager.calls import call_name, is_optimizer_code
from ..recorder.eager.collectors.base import ScalerMethod
from ..rerun.custom_functions import OWNER_OF_APPLY
from ..rerun.upcast import targets
from ..runtime.internals import frames, function_mode
from ..runtime.internals.autograd import in_backward
from ..runtime.internals.compat import BACKWARD_CALLS
from ..runtime.internals.compiler import uncompiled
from ..runtime.internals.dispatcher import unobserved
from ..runtime.internals.hook_points import hook, hook_overrides
from ..runtime.internals.ops import Args, Kwargs, tensors_among
from ..runtime.program.global_state import GlobalState
from ..runtime.program.names import Names
from ..runtime.program.request import plain_callable
from .finite_checks import is_loss_scale, number_in
from .statements import Statements
from .tape import Entry, Frame, Kind, Tape
from .whole_calls import Served, hook_compile

_MOST_ENTRIES = 200_000
_QUERIES = frozenset(
    "size dim numel stride len is_floating_point is_contiguous dtype device shape is_sparse _set_grad_enabled".split()
)
_SKIPPED = ("torch._ops.profiler", "torch.distributed")  # A replay must not communicate.
_TESTS = ("isfinite", "isnan", "isinf")
_READS = frozenset("item tolist numpy array bool float int is_nonzero equal allclose format".split())


class _Mode(TorchFunctionMode):
    def __init__(self, taper: Taper) -> None:
        super().__init__()
        self._taper = taper

    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        return self._taper.function(func, args, kwargs or {})


class Taper:
    """Its hooks stay for as long as `stack` does, and work between `begin` and `end`. They never raise into the loop.

    `before_backward` is called before each outermost backward pass, `after_call` after each call that it has taped,
    and `after_closure` when an optimizer's has ended.
    """

    def __init__(self, stack: ExitStack) -> None:
        self.tape: Tape | None = None
        self.before_backward = self.after_call = self.after_closure = lambda: None
        self._mode, self._statements = _Mode(self), Statements()
        self._thread, self._depth, self._pid = 0, 0, os.getpid()
        self._in_step = ExitStack()
        self._stepping: Any = None
        self._hook(stack)

    def begin(self, tape: Tape) -> None:
        self.tape, self._thread, self._depth = tape, threading.get_ident(), 0
        self._mode.__enter__()

    def end(self) -> None:
        self._in_step.close()
        self.tape = None
        self._statements.forget_frames()
        function_mode.remove(self._mode)

    def replace_tape(self, tape: Tape) -> None:
        self.tape = tape
        self._statements.forget_frames()

    def leave_functions(self) -> None:
        """From now on, a torch function is taped only if it is given to `function`."""
        function_mode.remove(self._mode)

    def is_outermost(self) -> bool:
        return self._is_on() and not self._depth and not in_backward()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """The mode is off too, so that compiled code and fast paths run as they do without us."""
        tape, was_on = self.tape, function_mode.remove(self._mode)
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
            if was_on and self.tape is tape:
                self._mode.__enter__()

    @contextmanager
    def away(self) -> Iterator[None]:
        """For running a tape."""
        with self.paused():
            tape, self.tape = self.tape, None
            try:
                yield
            finally:
                self.tape = tape

    def hook_compile(self, stack: ExitStack) -> None:
        """A compiled function is one call, since no mode may look inside it."""

        def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling() or not self.is_outermost():
                return function(*args, **kwargs)
            return self.taped("module", function, function, args, kwargs)

        hook_compile(stack, call)

    def function(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        name, is_skipped = call_name(func), str(getattr(func, "__module__", "")).startswith(_SKIPPED)
        if not self.is_outermost() or name in _QUERIES or is_skipped:
            return func(*args, **kwargs)
        kind: Kind = "backward" if func in BACKWARD_CALLS and name != "grad" else "function"
        return self.taped(kind, func, func, args, kwargs)

    def served(self, call: Served) -> Any:
        return self.taped("module", call.callee, call.callee, call.args, call.kwargs)

    def taped(self, kind: Kind, run: Any, again: Any, args: Args, kwargs: Kwargs) -> Any:
        """Make a call with `run`. A replay will make it with `again`."""
        tape, entry = self.tape, None
        assert tape
        with self.paused():
            if kind == "backward":
                self.before_backward()
            with self._carefully():
                entry = self._entry(tape, kind, again, args, kwargs)
            result = run(*args, **kwargs)
            with self._carefully():
                if entry:
                    tape.note_result(entry, result, (args, kwargs))
                    if entry.random and (not isinstance(again, nn.Module) or _has_weights(again)):
                        tape.note_output(result)
                    elif kind == "function" and tape.open_models:
                        _note_use_of_loss(tape, call_name(again), args, result)
            self.after_call()
        return result

    def _is_on(self) -> bool:
        return self.tape is not None and self._thread == threading.get_ident() and self._pid == os.getpid()

    @contextmanager
    def _carefully(self) -> Iterator[None]:
        try:
            with unobserved():
                yield
        except Exception as error:
            if self.tape and not self.tape.problem:
                self.tape.problem = str(error) or type(error).__name__

    def _entry(self, tape: Tape, kind: Kind, fn: Any, args: Args, kwargs: Kwargs) -> Entry | None:
        if tape.problem or len(tape.entries) >= _MOST_ENTRIES:
            tape.problem = tape.problem or f"the step makes more than {_MOST_ENTRIES:,} calls outside its modules"
            return None
        entry = Entry(kind, fn, None, (), torch.is_grad_enabled(), torch.is_inference_mode_enabled())
        if kind == "module":
            entry.random = GlobalState(tape.device)
            owner = getattr(fn, "__self__", fn)
            for root in [owner] if isinstance(owner, nn.Module) else _modules_near(fn, args):
                entry.attributes += [(part, vars(part).copy()) for part in tape.rewind.meet_module(root)]
            if not isinstance(owner, nn.Module):
                tape.rewind.meet_code(fn)
            if not isinstance(fn, nn.Module) or _has_weights(fn):
                tape.note_model(fn)
        entry.arguments = tape.template((args, kwargs), 3 if kind == "module" else 0)
        tape.rewind.meet_generators((*args, *kwargs.values()))
        if kind == "function":
            tape.note_write(written_by(fn, args, kwargs))
            tape.has_edits |= call_name(fn) == "grad" and len(args) == 2 and isinstance(args[1], torch.Tensor)
            if isinstance(fn, partial) and fn.func is _call_method:  # An autograd function.
                tape.rewind.meet_code(fn.args[0])
            if call_name(fn) == "register_hook":
                tape.rewind.meet_code(args[-1])
        elif kind == "backward":
            entry.attributes = [(part, vars(part).copy()) for part in tape.rewind.modules()]  # For a recomputation.
            tape.note_backward(tensors_among(args[:1]))
        entry.frames, frame = frames_here()
        if frame and (statement := self._statements.running_in(frame, tape)):
            entry.statement, statement.last = statement, entry
            statement.is_plain &= kind in ("function", "module")
        tape.entries.append(entry)
        return entry

    def _hook(self, stack: ExitStack) -> None:
        def outermost(kind: Kind, again: Callable[[Any], Any]) -> Callable[..., Any]:
            def call(stock: Any, thing: Any, /, *args: Any, **kwargs: Any) -> Any:
                if torch.compiler.is_dynamo_compiling() or not self.is_outermost():
                    return stock(thing, *args, **kwargs)
                if kind == "region" and self.tape:
                    self.tape.rewind.meet_object(thing)
                return self.taped(kind, partial(stock, thing), again(thing), args, kwargs)

            return call

        hook(stack, "torch.nn.Module.__call__")(outermost("module", lambda module: module))
        hook(stack, f"torch.autograd.{OWNER_OF_APPLY}.apply")(outermost("function", lambda cls: _late(cls, "apply")))
        for name in ("__enter__", "__exit__"):
            hook(stack, f"torch.autocast.{name}")(outermost("region", partial(_late, name=name)))
        for name in get_args(ScalerMethod):
            hook_overrides(stack, f"torch.amp.GradScaler.{name}", partial(self._scaler_call, name))
        stack.callback(optimizers.register_optimizer_step_pre_hook(self._before_step).remove)
        stack.callback(optimizers.register_optimizer_step_post_hook(self._after_step).remove)

    def _scaler_call(self, name: str, stock: Any, scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or not (self.is_outermost() and (tape := self.tape)):
            return stock(scaler, *args, **kwargs)
        with self._carefully():
            tape.rewind.meet_object(scaler)
            if name == "step" and args:  # The scaler may skip it here, and take it in another precision.
                tape.rewind.before_step(args[0])
        slot = tape.slot_of(args[0]) if name == "scale" and args else None
        result = self.taped("update", partial(stock, scaler), _late(scaler, name), args, kwargs)
        with self._carefully():
            tape.note_scaling(args[0] if args else None, slot, result)
        return result

    @uncompiled
    def _before_step(self, optimizer: Any, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
        """A closure's calls go onto the tape as if they had come before the step."""
        if not self._is_on():
            return None
        closure = kwargs.get("closure") or next(iter(args[1:]), None)
        if not (self.is_outermost() and callable(closure)):
            self._enter_step(optimizer)
            return None

        def run() -> Any:
            self._in_step.close()
            result = closure()
            self.after_closure()
            if self.tape and self._is_on():
                if _needs_closure(optimizer):
                    self.tape.problem = f"{type(optimizer).__name__} evaluates the model within its own step"
                self._enter_step(optimizer)
            return result

        self._stepping = optimizer
        self._in_step.enter_context(self.paused())
        return args[:1], {"closure": run}

    def _enter_step(self, optimizer: Any) -> None:
        tape, is_outermost = self.tape, self.is_outermost()
        assert tape
        if is_outermost:
            self._stepping = optimizer
            self._in_step.enter_context(self.paused())
        with self._carefully():
            tape.rewind.before_step(optimizer)
            if is_outermost:
                groups = [{key: x for key, x in group.items() if key != "params"} for group in optimizer.param_groups]
                self._entry(tape, "update", partial(_step, optimizer, groups), (), {})

    @uncompiled
    def _after_step(self, optimizer: Any, *_: Any) -> None:
        if self._is_on() and optimizer is self._stepping:
            self._stepping = None
            self._in_step.close()


def written_by(fn: Any, args: Args, kwargs: Kwargs) -> list[torch.Tensor]:
    return list(targets(fn, args, kwargs) or (args[:1] if call_name(fn) == "data" and args[1:] else ()))


def _note_use_of_loss(tape: Tape, name: str, args: Args, result: Any) -> None:
    """The loop has called this function between a model and its backward pass."""
    if name in _READS:
        tape.has_waited = True
    elif name in _TESTS and args:
        tape.note_test(args[0])
    elif name in ("mul", "rmul") and len(args) == 2 and tape.loose and tape.loose[-1][0] is tape.slot_of(result):
        loss, factor = args if getattr(args[0], "requires_grad", False) else args[::-1]
        if isinstance(factor, torch.Tensor) and tape.is_outside(factor) and not factor.requires_grad:
            factor = number_in(factor)
        if isinstance(factor, (int, float)) and is_loss_scale(factor):
            tape.note_scaling(loss, tape.slot_of(loss), result, by_hand=factor)


def _late(owner: Any, name: str) -> Callable[..., Any]:
    """A replay has hooks of its own, so the method is looked up then."""
    return partial(_call_method, owner, name)


def _call_method(owner: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(owner, name)(*args, **kwargs)


def _step(optimizer: Any, groups: list[dict[str, Any]]) -> None:
    for group, settings in zip(optimizer.param_groups, groups, strict=False):
        group.update(settings)
    type(optimizer).step(optimizer)


def _needs_closure(optimizer: Any) -> bool:
    """A replay takes the step without one."""
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _modules_near(function: Any, args: Args) -> list[nn.Module]:
    return Names(plain_callable(function), args, {}).modules()


def frames_here() -> tuple[tuple[Frame, ...], Any]:
    """Those that decide a call's site and phase; and the user's, unless a library made the call."""
    found: list[Frame] = []
    has_library = False
    for frame in frames.outward(sys._getframe(1)):
        code, owner = frame.f_code, frames.owner(frame.f_code.co_filename)
        if owner == "user" or (not has_library and (owner == "library" or is_optimizer_code(code))):
            found.append(Frame(code.co_filename, frame.f_lineno, code.co_name))
            has_library |= owner == "library"
        if owner == "user":
            return tuple(found), frame if len(found) == 1 else None
    return tuple(found), None
