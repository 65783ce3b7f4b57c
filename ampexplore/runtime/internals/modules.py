"""The tables in which an `nn.Module` keeps its parts and its hooks. Each function gives the live table, not a copy."""

from __future__ import annotations

from types import CodeType
from typing import Any

from torch import nn

HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """By name, without those of its children. An entry may be None."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    """By name, without those of its children. An entry may be None."""
    return module._buffers


def own_children(module: nn.Module) -> dict[str, Any]:
    """By name, found without running any code of the module's. It has none before its `__init__`."""
    return object.__getattribute__(module, "__dict__").get("_modules", {})


def forward_pre_hooks(module: nn.Module) -> dict[int, Any]:
    return module._forward_pre_hooks


def forward_hooks(module: nn.Module) -> dict[int, Any]:
    return module._forward_hooks


def has_forward_hooks(module: nn.Module) -> bool:
    """Whether a hook of its own runs before or after its forward."""
    return bool(module._forward_pre_hooks or module._forward_hooks)


def has_hooks(module: nn.Module) -> bool:
    """Whether a hook of its own runs before or after its forward or its backward."""
    return any(getattr(module, table) for table in HOOK_TABLES)


def module_call_code() -> CodeType:
    """The code of the outermost frame of a module's call."""
    return nn.Module._wrapped_call_impl.__code__
