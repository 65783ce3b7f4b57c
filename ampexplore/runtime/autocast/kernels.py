"""Python kernels on autocast's dispatch key, for as long as the user's code runs.

No mode sees autocast at work: one sees the call before it, another the ops after it. A kernel in
its place knows exactly which listed op is running and which operands it must cast. It hands the op
on to torch's own autocast kernel, or to an imitation of another device's.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from ...model.graph import Site
from ...model.recording import Settings
from ..internals.compiler import uncompiled
from ..internals.dispatcher import (
    autocast_key,
    destroy,
    find_op,
    forget_python_kernels,
    has_python_kernel,
    key_named,
    spend_override_warning,
)
from ..internals.modes import torch_function_off
from ..internals.ops import Args, Kwargs, tensors_among
from . import cast_lists as lists
from .imitation import Imitation, cast_target, is_eligible


@dataclass(slots=True)
class AutocastOp:
    """A run of an op on one of autocast's lists. `uncast` are the operands that still await `target`."""

    op: str
    policy: str
    target: torch.dtype | None
    uncast: list[torch.Tensor]

    def claims_cast(self, source: torch.Tensor, dtype: torch.dtype | None) -> bool:
        """Whether this cast is autocast's own, rather than one inside the op."""
        for index, operand in enumerate(self.uncast):
            if operand is source and self.target in (dtype, None):
                del self.uncast[index]
                return True
        return False


class _RunningKernels(threading.local):
    def __init__(self) -> None:
        self.listed: AutocastOp | None = None


_installed: dict[str, AutocastKernels | None] = {}  # By device.


class AutocastKernels:
    """`running.listed` is the listed op that this thread is inside; `watch` is entered around each.

    `unhonoured` are the ops whose rule on the imitated device could not be put in force.
    """

    def __init__(self, settings: Settings) -> None:
        self.device = settings.device
        self.watch: Callable[[AutocastOp], AbstractContextManager[Any]] = nullcontext
        self._rules = settings.rules
        self._imitation = Imitation(settings.rules) if settings.imitated else None
        self.running = _RunningKernels()
        self.unhonoured: set[str] = set()
        self._registered = ExitStack()

    @property
    def remarks(self) -> list[str]:
        """What the code asked of the imitated device and did not get."""
        return self._imitation.remarks.sentences() if self._imitation else []

    @property
    def lines_on_cpu(self) -> tuple[Site, ...]:
        """Those where the imitated autocast has left tensors alone, since the code keeps them on the CPU."""
        return tuple(self._imitation.remarks.placement.uncast_lines) if self._imitation else ()

    @property
    def chose_cpu(self) -> Site | None:
        """Where a library put a module on the CPU, if nothing has been sent to the imitated device."""
        placement = self._imitation.remarks.placement if self._imitation else None
        return placement.chose_cpu if placement and not placement.reached_device else None

    @contextmanager
    def inside(self, listed: AutocastOp | None) -> Iterator[None]:
        before, self.running.listed = self.running.listed, listed
        try:
            yield
        finally:
            self.running.listed = before

    @contextmanager
    def installed(self) -> Iterator[None]:
        """An op has room for one kernel, so those that a whole script runs under make way meanwhile."""
        with ExitStack() as stack:
            if outer := _installed.get(self.device):
                outer._registered.close()
                stack.callback(outer._register, outer._registered)
            _installed[self.device] = self
            stack.callback(_installed.__setitem__, self.device, outer)
            self._register(stack.enter_context(self._registered))
            yield

    def _register(self, stack: ExitStack) -> None:
        spend_override_warning()
        key = autocast_key(self.device)
        parsed, policies = key_named(key), self._policies()
        # Torch holds on to the kernels, and through a watcher they would hold the model.
        stack.callback(setattr, self, "watch", nullcontext)
        if self._imitation:
            stack.enter_context(self._imitation.installed())
        libraries = {space: torch.library.Library(space, "IMPL") for space in {_namespace(n) for n in policies}}
        for library in libraries.values():
            stack.callback(destroy, library)
        for name, policy in policies.items():
            library, op = libraries[_namespace(name)], find_op(name)
            if self._imitation and op.py_kernels.get(parsed):
                stack.enter_context(_without_python_rule(op, parsed))
            if policy is None:
                library.impl(op, torch.library.fallthrough_kernel, key)
            else:
                library.impl(op, self._kernel(op, policy, parsed), key, with_keyset=True)

    def _policies(self) -> dict[str, lists.Policy | None]:
        """The ops that get a kernel of ours. None takes an op off the CPU's lists."""
        own: dict[str, lists.Policy | None] = {**lists.cast_lists(self.device)}
        wanted = own
        if self._imitation:
            custom = lists.custom_rules(self._rules)
            own |= lists.custom_rules(self.device)
            wanted = dict.fromkeys(own) | lists.cast_lists(self._rules) | lists.unlisted_rules(self._rules) | custom
            self.unhonoured = {name for name, rule in custom.items() if rule == lists.Policy(lists.OWN_RULE)}
        # Torch keeps one Python kernel per op and key, so the user's could not be put back.
        theirs = {name for name in wanted if has_python_kernel(name, autocast_key(self.device))}
        self.unhonoured |= {name for name in theirs if wanted[name] != own.get(name)}
        left_alone = theirs | self.unhonoured
        return {name: policy for name, policy in wanted.items() if name not in left_alone}

    def _kernel(self, op: Any, policy: lists.Policy, key: Any) -> Callable[..., Any]:
        name, imitation, running = str(op), self._imitation, self.running
        stock: Any = None if imitation else torch.library.get_kernel(op, key)

        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            with torch_function_off():
                listed = self._listed(name, op, policy, args, kwargs)
                before, running.listed = running.listed, listed
                try:
                    with self.watch(listed):
                        if imitation:
                            return imitation.run(op, policy, listed.target, args, kwargs)
                        return stock.call_boxed(keys, *args, **kwargs)
                finally:
                    running.listed = before

        return partial(_call_uncompiled, kernel)

    def _listed(self, name: str, op: Any, policy: lists.Policy, args: Args, kwargs: Kwargs) -> AutocastOp:
        target = cast_target(op, policy, self.device, args)
        operands = tensors_among(args, kwargs.values())
        if policy.name in (lists.SET_DTYPE, lists.APPEND_DTYPE):
            operands = operands[:1]
            if any(isinstance(a, torch.dtype) for a in (*args, *kwargs.values())):
                return AutocastOp(name, policy.name, None, [])  # The user's own dtype stands.
        uncast = [t for t in operands if is_eligible(t, self.device) and t.dtype is not target]
        return AutocastOp(name, policy.name, target, uncast)


@contextmanager
def _without_python_rule(op: Any, key: Any) -> Iterator[None]:
    """Torch 2.11 files a rule for CUDA under the CPU's key too, where tracing would prefer it to ours."""
    rule = op.py_kernels.pop(key)
    try:
        forget_python_kernels(op)
        yield
    finally:
        op.py_kernels[key] = rule
        forget_python_kernels(op)


def _namespace(name: str) -> str:
    return name.partition("::")[0]


@uncompiled
def _call_uncompiled(kernel: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return kernel(*args, **kwargs)
