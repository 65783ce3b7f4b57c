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

from ..analysis.scale_by_hand import is_loss_scale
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
from .finite_checks import number_in
from .optimizers import has_weights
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


class _TapingMode(TorchFunctionMode):
    def __init__(self, taper: Taper) -> None:
        super().__init__()
        self._taper = taper

    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        return self._taper.function(func, args, kwargs or {})


class Taper:
    """Its hooks stay for as long as `stack` does, and work between `begin` and `end`. They never raise into the loop.

    A torch-function mode sees the loop's plain calls. Patches see those of modules, custom Functions, autocast regions
    and scalers, and torch's global step hooks see optimizers. Each goes through `taped`, but for an optimizer's step.

    Its owner may set three callbacks. `before_backward` is called before each outermost backward pass, `after_call`
    after each call that `taped` has made, and `after_closure` when an optimizer's closure has ended.
    """

    def __init__(self, stack: ExitStack) -> None:
        self.tape: Tape | None = None
        self.before_backward = self.after_call = self.after_closure = lambda: None
        self._mode = _TapingMode(self)
        self._statements = Statements()
        self._pid = os.getpid()
        self._thread = 0
        self._depth = 0  # Of the calls that are running. Only one at depth 0 is taped.
        self._stepping: Any = None  # The optimizer whose outermost step is running.
        self._in_step = ExitStack()  # Open between its two hooks.
        self._hook(stack)

    def begin(self, tape: Tape) -> None:
        """Tape the calls of this thread from now on."""
        self.tape = tape
        self._thread = threading.get_ident()
        self._depth = 0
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
        """Whether a call that is made now would be taped."""
        return self._is_on() and not self._depth and not in_backward()

    def _is_on(self) -> bool:
        return self.tape is not None and self._thread == threading.get_ident() and self._pid == os.getpid()

    @contextmanager
    def without_tape(self) -> Iterator[None]:
        """Take the tape away for a block, so that not even an optimizer within it is noted. Replays run so."""
        with self._within_call():
            tape, self.tape = self.tape, None
            try:
                yield
            finally:
                self.tape = tape

    @contextmanager
    def _within_call(self) -> Iterator[None]:
        """Take no call for an outermost one. The mode is off, so compiled code and fast paths run as without us."""
        tape = self.tape
        had_mode = function_mode.remove(self._mode)
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
            if had_mode and self.tape is tape:
                self._mode.__enter__()

    @contextmanager
    def _carefully(self) -> Iterator[None]:
        """Do work of our own, unobserved. If it fails, the step cannot run again, and the loop goes on."""
        try:
            with unobserved():
                yield
        except Exception as error:
            if self.tape and not self.tape.problem:
                self.tape.problem = str(error) or type(error).__name__

    # Taping one call.

    def taped(self, kind: Kind, run: Any, again: Any, args: Args, kwargs: Kwargs) -> Any:
        """Make a call with `run`, and put it on the tape. A replay will make it with `again`."""
        tape = self.tape
        assert tape
        entry = None
        with self._within_call():
            if kind == "backward":
                self.before_backward()
            with self._carefully():
                entry = self._entry(tape, kind, again, args, kwargs)
            result = run(*args, **kwargs)
            if entry:
                with self._carefully():
                    _note_result(tape, entry, args, kwargs, result)
            self.after_call()
        return result

    def _entry(self, tape: Tape, kind: Kind, fn: Any, args: Args, kwargs: Kwargs) -> Entry | None:
        """Add a call that is about to be made, and have the rewind note what it starts from. None for a spoilt tape."""
        if not tape.problem and len(tape.entries) >= _MOST_ENTRIES:
            tape.problem = f"the step makes more than {_MOST_ENTRIES:,} calls outside its modules"
        if tape.problem:
            return None
        entry = Entry(kind, fn, None, (), torch.is_grad_enabled(), torch.is_inference_mode_enabled())
        if kind == "module":
            _before_module(tape, entry, args)
        # A module may be given its tensors within plain objects, such as a cache.
        entry.arguments = tape.template((args, kwargs), objects=3 if kind == "module" else 0)
        tape.rewind.meet_generators((*args, *kwargs.values()))
        if kind == "function":
            _before_function(tape, fn, args, kwargs)
        elif kind == "backward":
            entry.attributes = _attributes_of(tape.rewind.modules())  # For a recomputation.
            tape.note_backward(tensors_among(args[:1]))
        entry.frames, frame = frames_here()
        if frame and (statement := self._statements.running_in(frame, tape)):
            entry.statement = statement
            statement.last = entry
            statement.is_plain &= kind in ("function", "module")
        tape.entries.append(entry)
        return entry

    # Where calls come from.

    def function(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        """Make a call of a torch function, and tape it unless a replay has no use for it."""
        name = call_name(func)
        is_skipped = str(getattr(func, "__module__", "")).startswith(_SKIPPED)
        if not self.is_outermost() or name in _QUERIES or is_skipped:
            return func(*args, **kwargs)
        kind: Kind = "backward" if func in BACKWARD_CALLS and name != "grad" else "function"
        return self.taped(kind, func, func, args, kwargs)

    def served(self, call: Served) -> Any:
        """Make and tape a call that is a step by itself."""
        return self.taped("module", call.callee, call.callee, call.args, call.kwargs)

    def hook_compile(self, stack: ExitStack) -> None:
        """Tape a compiled function as one call, like a module's, since no mode may look inside it."""

        def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling() or not self.is_outermost():
                return function(*args, **kwargs)
            return self.taped("module", function, function, args, kwargs)

        hook_compile(stack, call)

    def _hook(self, stack: ExitStack) -> None:
        def taping(kind: Kind, again: Callable[[Any], Any]) -> Callable[..., Any]:
            """A hook for a method. `again` is given its object, and returns what a replay is to call."""

            def call(stock: Any, thing: Any, /, *args: Any, **kwargs: Any) -> Any:
                if torch.compiler.is_dynamo_compiling() or not self.is_outermost():
                    return stock(thing, *args, **kwargs)
                if kind == "region" and self.tape:
                    self.tape.rewind.meet_amp_object(thing)
                return self.taped(kind, partial(stock, thing), again(thing), args, kwargs)

            return call

        hook(stack, "torch.nn.Module.__call__")(taping("module", lambda module: module))
        hook(stack, f"torch.autograd.{OWNER_OF_APPLY}.apply")(taping("function", partial(_late, name="apply")))
        for name in ("__enter__", "__exit__"):
            hook(stack, f"torch.autocast.{name}")(taping("region", partial(_late, name=name)))
        for name in get_args(ScalerMethod):
            hook_overrides(stack, f"torch.amp.GradScaler.{name}", partial(self._scaler_call, name))
        stack.callback(optimizers.register_optimizer_step_pre_hook(self._before_step).remove)
        stack.callback(optimizers.register_optimizer_step_post_hook(self._after_step).remove)

    def _scaler_call(self, name: str, stock: Any, scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Make and tape a call of a scaler's method, and note which loss it scales."""
        if torch.compiler.is_dynamo_compiling() or not self.is_outermost():
            return stock(scaler, *args, **kwargs)
        tape = self.tape
        assert tape
        with self._carefully():
            tape.rewind.meet_amp_object(scaler)
            if name == "step" and args:  # The scaler may skip it here, and take it in another precision.
                tape.rewind.before_step(args[0])
        loss = args[0] if name == "scale" and args else None
        slot = tape.slot_of(loss)
        result = self.taped("update", partial(stock, scaler), _late(scaler, name), args, kwargs)
        with self._carefully():
            tape.note_scaling(loss, slot, result)
        return result

    # An optimizer's step.

    @uncompiled
    def _before_step(self, optimizer: Any, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
        """Tape the step. One with a closure gets another, whose calls are taped as if they had come before the step."""
        if not self._is_on():
            return None
        closure = kwargs.get("closure") or next(iter(args[1:]), None)
        if not (self.is_outermost() and callable(closure)):
            self._enter_step(optimizer)
            return None

        def taped_closure() -> Any:
            self._in_step.close()
            result = closure()
            self.after_closure()
            if self.tape and self._is_on():
                if _needs_closure(optimizer):
                    self.tape.problem = f"{type(optimizer).__name__} evaluates the model within its own step"
                self._enter_step(optimizer)
            return result

        self._stepping = optimizer
        self._in_step.enter_context(self._within_call())
        return args[:1], {"closure": taped_closure}

    def _enter_step(self, optimizer: Any) -> None:
        """Tell the rewind of any step, also of one within a scaler's. Only an outermost one is a call of the tape."""
        tape = self.tape
        assert tape
        is_outermost = self.is_outermost()
        if is_outermost:
            self._stepping = optimizer
            self._in_step.enter_context(self._within_call())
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


def _before_module(tape: Tape, entry: Entry, args: Args) -> None:
    """Note what a call of a module, of its method or of a compiled function starts from."""
    entry.random = GlobalState(tape.device)
    owner = getattr(entry.fn, "__self__", entry.fn)
    roots = [owner] if isinstance(owner, nn.Module) else Names(plain_callable(entry.fn), args, {}).modules()
    for root in roots:
        entry.attributes += _attributes_of(tape.rewind.meet_module(root))
    if not isinstance(owner, nn.Module):
        tape.rewind.meet_code(entry.fn)
    if _is_model(entry.fn):
        tape.note_model(entry.fn)


def _before_function(tape: Tape, fn: Any, args: Args, kwargs: Kwargs) -> None:
    """Note what a call of a torch function is about to write, and any code of the user's that it brings along."""
    name = call_name(fn)
    tape.note_write(written_by(fn, args, kwargs))
    sets_gradient = name == "grad" and len(args) == 2 and isinstance(args[1], torch.Tensor)
    if sets_gradient:
        tape.has_edits = True
    is_custom_function = isinstance(fn, partial) and fn.func is _call_method
    if is_custom_function:
        tape.rewind.meet_code(fn.args[0])
    if name == "register_hook":
        tape.rewind.meet_code(args[-1])


def _note_result(tape: Tape, entry: Entry, args: Args, kwargs: Kwargs, result: Any) -> None:
    tape.note_result(entry, result, (args, kwargs))
    if entry.kind == "module" and _is_model(entry.fn):
        tape.note_output(result)
    elif entry.kind == "function" and tape.open_models:
        _note_use_of_loss(tape, call_name(entry.fn), args, result)


def _note_use_of_loss(tape: Tape, name: str, args: Args, result: Any) -> None:
    """Note a call between a model and its backward pass that reads a number, tests one, or scales the loss."""
    if name in _READS:
        tape.has_read_number = True
    elif name in _TESTS and args:
        tape.note_test(args[0])
    elif name in ("mul", "rmul") and len(args) == 2:
        may_be_loss = tape.loose and tape.loose[-1][0] is tape.slot_of(result)
        if may_be_loss:
            _note_scaling_by_hand(tape, args, result)


def _note_scaling_by_hand(tape: Tape, operands: Args, product: torch.Tensor) -> None:
    """Take a product for a scaled loss if the other factor is a power of two that the step did not compute."""
    loss, factor = operands
    if not getattr(loss, "requires_grad", False):
        factor, loss = operands
    if isinstance(factor, torch.Tensor) and tape.is_outside(factor) and not factor.requires_grad:
        factor = number_in(factor)
    if isinstance(factor, (int, float)) and is_loss_scale(factor):
        tape.note_scaling(loss, tape.slot_of(loss), product, by_hand=factor)


def _is_model(callee: Any) -> bool:
    """False for a module without weights, such as a criterion."""
    return not isinstance(callee, nn.Module) or has_weights(callee)


def _attributes_of(modules: list[nn.Module]) -> list[tuple[nn.Module, dict[str, Any]]]:
    return [(module, vars(module).copy()) for module in modules]


def written_by(fn: Any, args: Args, kwargs: Kwargs) -> list[torch.Tensor]:
    """The tensors that a call of a torch function writes, with one whose `.data` it sets."""
    if written := targets(fn, args, kwargs):
        return list(written)
    sets_data = call_name(fn) == "data" and len(args) > 1
    return [args[0]] if sets_data else []


def _late(owner: Any, name: str) -> Callable[..., Any]:
    """A method that is looked up only when it is called, since a replay has hooks of its own."""
    return partial(_call_method, owner, name)


def _call_method(owner: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(owner, name)(*args, **kwargs)


def _step(optimizer: Any, groups: list[dict[str, Any]]) -> None:
    for group, settings in zip(optimizer.param_groups, groups, strict=False):
        group.update(settings)
    type(optimizer).step(optimizer)


def _needs_closure(optimizer: Any) -> bool:
    """Whether it cannot step without one, as a replay would have it do."""
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def frames_here() -> tuple[tuple[Frame, ...], Any]:
    """The frames that decide the running call's site and phase, and the user's live frame if it made the call."""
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
