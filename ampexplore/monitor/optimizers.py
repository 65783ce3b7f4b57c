"""Notices the updates of a script: those of torch's optimizers, of scalers, and of what wraps or imitates them."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial, wraps
from types import FunctionType
from typing import Any, Protocol

import torch
from torch.optim import Optimizer

from ..runtime.internals.compiler import uncompiled
from ..runtime.internals.dispatcher import unobserved
from ..runtime.internals.hook_points import hook, hook_overrides, patched
from .finite_checks import all_finite


class UpdateListener(Protocol):
    def is_ours(self) -> bool:
        """Whether what happens on this thread, now, counts."""

    def on_new_optimizer(self) -> None: ...

    def before_update(self, stepper: Any, has_closure: bool) -> None:
        """An optimizer or a scaler is about to step."""

    def after_update(self, stepped: list[Any], ends_step: bool) -> None:
        """It has returned, and these optimizers have `stepped`."""

    def has_gradients(self) -> bool:
        """Whether a backward pass has run since the last update."""


class Optimizers:
    """Tells a listener of the outermost calls that update the weights, or skip that."""

    def __init__(self, listener: UpdateListener) -> None:
        self._listener = listener
        self._known: weakref.WeakSet[Any] = weakref.WeakSet()
        self._done: weakref.WeakSet[Any] = weakref.WeakSet()
        self._kinds: set[type] = set()
        self._depth = 0
        self._stepped: list[Any] = []
        self._has_looked = False
        self._awaits_scaler = False  # It has had its turn with an optimizer, and its `update` will count the step.

    def __bool__(self) -> bool:
        return bool(self._known)

    def begin_step(self) -> None:
        self._done.clear()

    def have_all_stepped(self) -> bool:
        return all(optimizer in self._done for optimizer in self._known)

    def __iter__(self) -> Iterator[Any]:
        return iter(list(self._known))

    def would_all_be_spoilt(self, leaves: list[torch.Tensor]) -> bool:
        """Whether each optimizer of these leaves has inf or NaN in its gradients already.

        It is no harm for one to, as a discriminator does in the backward pass of its generator.
        """
        fed = set(map(id, leaves))
        with unobserved():
            groups = [[weight.grad for weight in weights_of(one) if id(weight) in fed] for one in self]
        return any(groups) and not any(all_finite(gradients) for gradients in groups if gradients)

    def weights(self) -> list[torch.Tensor]:
        return [weight for optimizer in self._known for weight in weights_of(optimizer)]

    def hook(self, stack: ExitStack) -> None:
        """Torch's step hooks will not do: a recording adds its own, and they cannot change while they run."""
        self._stack = stack

        @hook(stack, "torch.optim.Optimizer.__init__")
        def init(stock: Any, optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
            stock(optimizer, *args, **kwargs)
            if self._listener.is_ours():
                self._known.add(optimizer)
                if type(optimizer) not in self._kinds:
                    self._kinds.add(type(optimizer))
                    hook(stack, "torch.optim.Optimizer.step", on=type(optimizer))(partial(self._call, _always))
                self._listener.on_new_optimizer()

        hook_overrides(stack, "torch.amp.GradScaler.step", partial(self._call, lambda scaler: not scaler.is_enabled()))
        hook_overrides(stack, "torch.amp.GradScaler.update", partial(self._call, _always))
        hook(stack, "torch.optim.Optimizer.zero_grad")(self._zero_grad)
        hook(stack, "torch.nn.Module.zero_grad")(self._zero_grad)

    def find_wrappers(self) -> None:
        """DeepSpeed, Megatron and apex step through a class of their own, which calls torch's only for a finite step.

        Call this once training has begun, when every such class has been imported.
        """
        if self._has_looked:
            return
        self._has_looked = True
        for kind in _all_classes():
            method = vars(kind).get("step")
            if isinstance(method, FunctionType) and _imitates_optimizer(kind):
                self._stack.enter_context(patched(kind, "step", self._wrapping(method)))

    def _wrapping(self, method: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(method)
        def step(thing: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not hasattr(thing, "param_groups"):
                return method(thing, *args, **kwargs)
            return self._call(_always, method, thing, *args, **kwargs)

        return step

    def _call(self, ends_step: Callable[[Any], bool], stock: Any, thing: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._enter(thing, any(map(callable, (*args, *kwargs.values()))))
        try:
            result = stock(thing, *args, **kwargs)
        except BaseException:
            self._depth -= 1
            raise
        self._leave(thing, args[:1], ends_step(thing))
        return result

    @uncompiled
    def _enter(self, stepper: Any, has_closure: bool) -> None:
        if not self._depth and self._listener.is_ours():
            self._stepped = []
            self._listener.before_update(stepper, has_closure)
        self._depth += 1

    @uncompiled
    def _leave(self, stepper: Any, given: tuple[Any, ...], ends_step: bool) -> None:
        self._depth -= 1
        if not self._listener.is_ours():
            return
        # A scaler that skips the step has dealt with its optimizer too.
        self._done.update(thing for thing in (stepper, *given) if isinstance(thing, Optimizer))
        if isinstance(stepper, torch.amp.GradScaler):
            self._awaits_scaler = not ends_step
        else:
            self._stepped = [*(other for other in self._stepped if other is not stepper), stepper]
        if not self._depth:
            stepped, self._stepped = self._stepped, []
            self._listener.after_update(stepped, ends_step)

    def _zero_grad(self, stock: Any, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            self._note_dropping(owner)
        return stock(owner, *args, **kwargs)

    @uncompiled
    def _note_dropping(self, owner: Any) -> None:
        """A loop that drops gradients with inf or NaN has skipped an update. Others it may drop within a step."""
        is_pending = self._listener.is_ours() and self._listener.has_gradients()
        if self._depth or self._awaits_scaler or not (self and is_pending):
            return
        with unobserved():
            weights = owner.parameters() if isinstance(owner, torch.nn.Module) else weights_of(owner)
            is_skipped = not all_finite(weight.grad for weight in weights)
        if is_skipped:
            self._listener.after_update([], ends_step=True)


def weights_of(optimizer: Any) -> list[torch.Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def has_weights(module: torch.nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def holds_optimizer(module: torch.nn.Module) -> bool:
    """Whether a module is an engine, which runs backward and the update itself."""
    drives = all(inspect.getattr_static(type(module), name, None) for name in ("backward", "step"))
    return drives and any(isinstance(x, Optimizer) or _imitates_optimizer(type(x)) for x in vars(module).values())


def wraps_optimizer(stepper: Any) -> bool:
    """Whether it steps on copies of the weights, and not on those of the model."""
    inner = [thing for thing in getattr(stepper, "__dict__", {}).values() if isinstance(thing, Optimizer)]
    return any(not isinstance(weight, torch.nn.Parameter) for optimizer in inner for weight in weights_of(optimizer))


def _imitates_optimizer(kind: type) -> bool:
    has_methods = all(inspect.getattr_static(kind, name, None) for name in ("step", "zero_grad"))
    return has_methods and not {Optimizer, torch.nn.Module} & set(kind.__mro__)


def _all_classes() -> list[type]:
    found: list[type] = [object]
    seen = {id(object)}
    for kind in found:
        children: list[type] = type.__subclasses__(kind)
        for child in children:
            if id(child) not in seen:
                seen.add(id(child))
                found.append(child)
    return found


def _always(_: Any) -> bool:
    return True
