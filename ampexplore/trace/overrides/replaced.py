"""Traces the user's implementation in place of an op, and makes sure that it has a derivative."""

from __future__ import annotations

import inspect
import weakref
from typing import Any

import torch
from torch._library.custom_ops import OPDEFS
from torch.utils._python_dispatch import TorchDispatchMode

from ..compat import C
from ..ops import Args, Kwargs, describe, tensors_among
from .rules import Rule, by_name

_GENERATED_FOR_OP = "GeneratedBackwardFor_"
_OWNER = "ampexplore_override"


def call(rule: Rule, op: Any, args: Args, kwargs: Kwargs) -> Any:
    assert rule.impl
    operands = tensors_among(args, kwargs.values())
    trains = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in operands)
    first_step = C._autograd._get_sequence_nr()
    args, kwargs = _arguments(rule.impl, op, args, kwargs)
    with _CustomOps() as seen:
        result = rule.impl(*args, **kwargs)
    _check_result(op, result)
    if trains:
        results = [tensor for tensor in tensors_among([result]) if tensor.is_floating_point() or tensor.is_complex()]
        steps = _steps_since(first_step, results)
        for step in steps:
            step.metadata.setdefault(_OWNER, []).append(weakref.ref(rule))
        _check_derivative(op, results, steps, list(seen.ops))
    return result


def in_own_backward(rule: Rule) -> bool:
    """A derivative often runs the op again, and would come back to itself for ever."""
    step = C._current_autograd_node()
    return step is not None and any(owner() is rule for owner in step.metadata.get(_OWNER, ()))


class _CustomOps(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.ops: dict[Any, None] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        if isinstance(func, torch._ops.OpOverload) and describe(func).foreign:
            self.ops[func] = None
        return func(*args, **(kwargs or {}))


def _arguments(impl: Any, op: Any, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """All of the schema's, unless `impl` takes only those that were given."""
    named, slots = by_name(op, args, kwargs), op._schema.arguments
    full = (
        tuple(named[s.name] for s in slots if not s.kwarg_only),
        {s.name: named[s.name] for s in slots if s.kwarg_only},
    )
    try:
        signature = inspect.signature(getattr(impl, "_init_fn", impl))  # A custom op's own function.
    except (TypeError, ValueError):
        return args, kwargs
    for positional, keywords in (full, (full[0], kwargs), (args, kwargs)):
        try:
            signature.bind(*positional, **keywords)
        except TypeError:
            continue
        return positional, keywords
    raise TypeError(f"The override of {op} takes {signature}, which does not fit {op._schema}.")


def _check_result(op: Any, result: Any) -> None:
    returns = op._schema.returns
    if len(returns) > 1:
        fits = isinstance(result, (tuple, list)) and len(result) == len(returns)
    else:
        fits = not returns or str(returns[0].type) != "Tensor" or isinstance(result, torch.Tensor)
    if not fits:
        raise TypeError(f"The override of {op} returned {type(result).__name__}, which does not fit {op._schema}.")


def _steps_since(first: int, results: list[torch.Tensor]) -> list[Any]:
    steps: dict[Any, None] = {}
    waiting = [tensor.grad_fn for tensor in results]
    for step in waiting:
        is_new = step is not None and first <= step._sequence_nr() < C._autograd._get_sequence_nr()
        if step is not None and is_new and step not in steps:
            steps[step] = None
            waiting += [earlier for earlier, _ in step.next_functions]
    return list(steps)


def _check_derivative(op: Any, results: list[torch.Tensor], steps: list[Any], custom_ops: list[Any]) -> None:
    """Torch would trace an op without one into a backward graph that gives no gradients, and say nothing."""
    names = [step.name() for step in steps]
    is_cut = bool(results) and not any(tensor.requires_grad for tensor in results)
    falls_back = is_cut or any("NotImplemented" in name for name in names)
    missing = []
    for custom in custom_ops:
        generated = _GENERATED_FOR_OP + str(custom).replace(".", "_")
        if definition := OPDEFS.get(custom._schema.name):
            lacks = definition._backward_fn is None and any(name.startswith(generated) for name in names)
        else:
            lacks = falls_back and not custom.has_kernel_for_dispatch_key(C.DispatchKey.Autograd)
        missing += [custom._schema.name] * lacks
    if missing:
        raise RuntimeError(
            f"The override of {op} calls {' and '.join(missing)}, which has no derivative. Register one with "
            f"torch.library.register_autograd({missing[0]!r}, backward, setup_context=...), "
            "or compile under torch.no_grad()."
        )
    if falls_back:
        raise RuntimeError(
            f"The override of {op} has no derivative: its operands need gradients, and none leads back from its "
            "result. Give it one with torch.library.register_autograd or a torch.autograd.Function, "
            "or compile under torch.no_grad()."
        )
