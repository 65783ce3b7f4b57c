"""Traces the user's implementation in place of an op."""

from __future__ import annotations

import inspect
from functools import partial
from typing import Any

import torch

from ..internals.autograd import running_node
from ..internals.custom_ops import declared_function
from ..internals.ops import Args, Kwargs, schema_of
from . import derivatives
from .rules import Rule, by_name

_OWNERS = "ampexplore_overrides"


def call(rule: Rule, op: Any, args: Args, kwargs: Kwargs) -> Any:
    assert rule.impl
    positional, keywords = _arguments(rule.impl, op, args, kwargs)
    run = partial(rule.impl, *positional, **keywords)
    trains = derivatives.is_needed(args, kwargs)
    result, nodes = derivatives.checked(f"The override of {op}", run) if trains else (run(), [])
    _check_result(op, result)
    for node in nodes:
        node.metadata.setdefault(_OWNERS, []).append(rule)
    return result


def in_own_backward(rule: Rule) -> bool:
    """A derivative often runs the op again, and would come back to itself for ever."""
    node = running_node()
    return node is not None and rule in node.metadata.get(_OWNERS, ())


def _arguments(impl: Any, op: Any, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """All of the schema's, unless `impl` takes only those that were given."""
    named, slots = by_name(op, args, kwargs), schema_of(op).arguments
    full = (
        tuple(named[s.name] for s in slots if not s.kwarg_only),
        {s.name: named[s.name] for s in slots if s.kwarg_only},
    )
    try:
        signature = inspect.signature(declared_function(impl))
    except (TypeError, ValueError):
        return args, kwargs
    for positional, keywords in (full, (full[0], kwargs), (args, kwargs)):
        try:
            signature.bind(*positional, **keywords)
        except TypeError:
            continue
        return positional, keywords
    raise TypeError(f"The override of {op} takes {signature}, which does not fit {schema_of(op)}.")


def _check_result(op: Any, result: Any) -> None:
    returns = schema_of(op).returns
    if len(returns) > 1:
        fits = isinstance(result, (tuple, list)) and len(result) == len(returns)
    else:
        fits = not returns or str(returns[0].type) != "Tensor" or isinstance(result, torch.Tensor)
    if not fits:
        raise TypeError(f"The override of {op} returned {type(result).__name__}, which does not fit {schema_of(op)}.")
