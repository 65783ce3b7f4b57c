"""Puts the rules in the way of AOTAutograd's tracing, and of nothing else.

A traced op is met at autograd's key or, under `inference_mode`, where functionalization begins.
Only the Python dispatcher's tables are touched, which eager code never reads.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from torch.fx.experimental import proxy_tensor

from ...errors import resting_on_torch
from ..internals.compiler import turn_disk_caches_off
from ..internals.dispatcher import DispatchKey, forget_python_kernels, kernel_at, key_named, resolved_key
from ..internals.fakes import functional_mode_type, is_functionalizing
from ..internals.hook_points import hook
from ..internals.modes import top_dispatch_mode_off
from ..internals.ops import Args, Kwargs
from . import replaced, whole
from .rules import Rule

_BACKENDS = "CPU CUDA HIP XLA MPS IPU XPU HPU VE Lazy MTIA MAIA PrivateUse1 PrivateUse2 PrivateUse3 Meta".split()

_rules: list[Rule] = []
_installed = ExitStack()
_lock = threading.RLock()


class _RunningOverrides(threading.local):
    def __init__(self) -> None:
        self.inside: list[tuple[Rule, Any]] = []
        # Torch's settings belong to a thread.
        self.blocks, self.settings = 0, ExitStack()


_running = _RunningOverrides()


def in_force() -> tuple[Rule, ...]:
    """The outermost first."""
    return tuple(_rules)


@contextmanager
def applied(rules: Iterable[Rule]) -> Iterator[None]:
    """Within the block these rules hold too, and win over those around it."""
    with ExitStack() as stack:
        if rules := list(rules):
            with resting_on_torch("preserve() or override()"):
                stack.enter_context(_disk_caches_off())
                stack.callback(_change, [], rules)
                _change(rules, [])
        yield


@contextmanager
def _disk_caches_off() -> Iterator[None]:
    """Their keys know nothing of the rules: a graph from one would ignore them, or serve a later compile."""
    _running.blocks += 1
    try:
        if _running.blocks == 1:
            turn_disk_caches_off(_running.settings)
        yield
    finally:
        _running.blocks -= 1
        if not _running.blocks:
            _running.settings.close()


def _change(added: list[Rule], removed: list[Rule]) -> None:
    """Start from torch's own tables each time, so that blocks may end in any order."""
    with _lock:
        _installed.close()
        _rules[:] = [rule for rule in (*_rules, *added) if rule not in removed]
        if ops := {op for rule in _rules for op in rule.ops}:
            _hook_tracing(ops)
            for op in ops:
                _hook_operator(op)


def _dispatch(op: Any, stock: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    """Follow the innermost rule that is not already at work on this call."""
    if whole.is_passing(op) or not is_functionalizing():
        return stock(*args, **kwargs)
    for rule in reversed(_rules):
        if (rule, op) not in _running.inside and rule.covers(op, args, kwargs) and not replaced.in_own_backward(rule):
            _running.inside.append((rule, op))
            try:
                return replaced.call(rule, op, args, kwargs) if rule.impl else whole.call(op, stock, args, kwargs)
            finally:
                _running.inside.pop()
    return stock(*args, **kwargs)


def _hook_operator(op: Any) -> None:
    def at_autograd(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return _dispatch(op, stock, args, kwargs)

    def at_functionalization(mode: Any, /, *args: Any, **kwargs: Any) -> Any:
        with mode:
            return _dispatch(op, kernel_at(op, DispatchKey.Python), args, kwargs)

    @hook(_installed, "torch._ops.OpOverload.decompose", on=op)
    def decompose(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        is_tracing = is_functionalizing() or proxy_tensor.get_proxy_mode()  # Fake tensors need the parts.
        return NotImplemented if whole.is_passing(op) and is_tracing else stock(*args, **kwargs)

    kernels = {}
    for backend in _BACKENDS:
        with suppress(RuntimeError):  # Not in this version of torch.
            key = key_named(f"Autograd{backend}")
            resolved = resolved_key(op, key)
            kernels[key] = partial(at_autograd, op.py_kernels.get(resolved) or kernel_at(op, resolved))
    _installed.callback(forget_python_kernels, op)
    _add_entries(op.py_kernels, kernels)
    if (mode := functional_mode_type()) not in op.python_key_table:
        _add_entries(op.python_key_table, {mode: at_functionalization})
    forget_python_kernels(op)


def _hook_tracing(ops: set[Any]) -> None:
    # The ops of a composite that functionalization splits do not pass the Python dispatcher.
    @hook(_installed, "torch._subclasses.functional_tensor.FunctionalTensorMode.__torch_dispatch__")
    def dispatch(functionalize: Any, mode: Any, func: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        if func not in ops:
            return functionalize(mode, func, types, args, kwargs)

        def stock(*args: Any, **kwargs: Any) -> Any:
            with top_dispatch_mode_off():
                return functionalize(mode, func, types, args, kwargs)

        with mode:
            return _dispatch(func, stock, args, kwargs or {})

    @hook(_installed, "torch.fx.experimental.proxy_tensor.maybe_handle_decomp")
    def look_up_decomposition(look_up: Any, mode: Any, op: Any, *args: Any, **kwargs: Any) -> Any:
        is_kept = op in ops and any(op in rule.ops and not rule.impl for rule in _rules)
        return NotImplemented if is_kept else look_up(mode, op, *args, **kwargs)


def _add_entries(table: dict[Any, Any], entries: dict[Any, Any]) -> None:
    _installed.callback(table.update, {key: table[key] for key in entries if key in table})
    for key in entries:
        _installed.callback(table.pop, key, None)
    table.update(entries)
