"""The tables in which modules and optimizers keep their parts and hooks. A dict from here is the live one."""

from __future__ import annotations

from types import CodeType
from typing import Any

from torch import nn

HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
# The attributes in which an RNN lists its weights a second time.
RNN_WEIGHT_LISTS = ("_flat_weights", "_flat_weight_refs")


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """By name, without those of its children. An entry may be None."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    """By name, without those of its children. An entry may be None."""
    return module._buffers


def own_children(module: nn.Module) -> dict[str, Any]:
    """By name, found without running any code of the module's. It has none before its `__init__`."""
    return object.__getattribute__(module, "__dict__").get("_modules", {})


def is_initialised(module: nn.Module) -> bool:
    """Whether `Module.__init__` has made its tables."""
    return "_modules" in vars(module)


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


def hooks_of_module(module: nn.Module) -> list[Any]:
    return [hook for table in HOOK_TABLES for hook in vars(module).get(table, {}).values()]


def hooks_of_all_modules() -> list[Any]:
    """Those that were registered globally."""
    return [hook for table in HOOK_TABLES for hook in vars(nn.modules.module).get(f"_global{table}", {}).values()]


def unwrapped_hook(hook: Any) -> Any:
    """The function that was registered, where torch has wrapped it."""
    return getattr(hook, "hook", hook) if type(hook) is nn.modules.module._WrappedHook else hook


def module_call_code() -> CodeType:
    """The code of the outermost frame of a module's call."""
    return nn.Module._wrapped_call_impl.__code__


def takes_step_hooks(optimizer: Any) -> bool:
    """Whether `Optimizer.__init__` has made its tables of hooks. Some subclasses never call it."""
    return hasattr(optimizer, "_optimizer_step_pre_hooks")
