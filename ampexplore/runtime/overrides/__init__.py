"""Keeps an operator whole, or replaces it, while AOTAutograd traces."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from ..internals.custom_ops import declared_overload
from ..internals.dispatcher import all_op_names, has_any_kernel
from ..internals.ops import OpOverload, OpOverloadPacket, schema_of
from .hooks import applied, in_force
from .rules import Rule

__all__ = ["Rule", "applied", "in_force", "override", "preserve"]


def preserve(*ops: Any) -> AbstractContextManager[None]:
    """Keep these operators whole in the graphs that AOTAutograd traces within the block.

    A composite operator has no derivative of its own, so its backward runs the stock composite
    again and differentiates that. Eager code, and graphs compiled earlier, are not affected.

    Args:
        ops: operators such as `torch.ops.aten.instance_norm`, one overload or all, or their names.
    """
    if not ops:
        raise TypeError("preserve() needs at least one operator, such as torch.ops.aten.instance_norm.")
    return applied([Rule(tuple(overload for op in ops for overload in _overloads(op)))])


def override(
    op: Any, impl: Callable[..., Any], *, device: torch.device | str | None = None
) -> AbstractContextManager[None]:
    """Trace `impl` in place of an operator, in the graphs that AOTAutograd traces within the block.

    Args:
        op: an operator such as `torch.ops.aten.instance_norm`, one overload or all, or its name.
        impl: takes the arguments of the operator's schema; usually a custom op. Within it, and
            within its backward, `op` is the stock operator.
        device: the one device type to replace it for; by default all.
    """
    overloads = _overloads(op)
    if not callable(impl):
        raise TypeError(f"impl must be callable, not {type(impl).__name__}.")
    return applied([Rule(overloads, impl, _device_type(device))])


def _device_type(device: torch.device | str | None) -> str | None:
    if device is None:
        return None
    if not isinstance(device, (str, torch.device)):
        raise TypeError(f"device must be a device type such as 'cuda', not {type(device).__name__}.")
    try:
        parsed = torch.device(device)
    except RuntimeError:
        raise ValueError(f"device={device!r} is not a device type, such as 'cpu', 'cuda' or 'meta'.") from None
    if parsed.index is not None:
        raise ValueError(f"Operators are dispatched by device type: pass {parsed.type!r}, not {str(device)!r}.")
    return parsed.type


def _overloads(op: Any) -> tuple[Any, ...]:
    found = _named(op) if isinstance(op, str) else declared_overload(op)
    if isinstance(found, OpOverloadPacket):
        candidates = [getattr(found, name) for name in found.overloads()]
    elif isinstance(found, OpOverload):
        candidates = [found]
    else:
        name = getattr(op, "__name__", "")
        example = name if isinstance(getattr(torch.ops.aten, name, None), OpOverloadPacket) else None
        raise TypeError(
            f"{name or repr(op)} is not an operator. Pass one such as torch.ops.aten.{example or 'instance_norm'}."
        )
    dispatched = [overload for overload in candidates if has_any_kernel(overload.name())]
    usable = tuple(o for o in dispatched if not any(argument.alias_info for argument in schema_of(o).arguments))
    if not usable:
        why = "writes to an operand or returns a view of one" if dispatched else "does not go through the dispatcher"
        raise ValueError(f"{found} {why}, so it can be neither preserved nor overridden.")
    return usable


def _named(name: str) -> Any:
    """ "instance_norm", "aten::instance_norm" or "aten.instance_norm.default"."""
    parts = name.removeprefix("torch.ops.").replace("::", ".").split(".")
    for path in (parts, ["aten", *parts]):
        found: Any = torch.ops
        # Asking for a namespace would create it.
        if len(path) > 1 and any(op.startswith(f"{path[0]}::") for op in all_op_names()):
            for part in path:
                found = getattr(found, part, None)
            if isinstance(found, (OpOverload, OpOverloadPacket)):
                return found
    raise ValueError(f"There is no operator {name!r}.")
