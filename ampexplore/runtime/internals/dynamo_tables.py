"""Torch lists its own functions and classes once per process, and must not list what we patch them with."""

from __future__ import annotations

from contextlib import ExitStack, suppress
from functools import cache

from .hook_points import replace
from .lookup import find

_TABLES = {
    "torch.overrides": "get_ignored_functions get_testing_overrides _get_tensor_methods",
    "torch._dynamo.trace_rules": "get_torch_obj_rule_map get_tensor_method",
    "torch._dynamo.variables.torch": "get_overridable_functions TorchInGraphFunctionVariable._get_handlers",
    "torch._dynamo.variables.user_defined": "UserDefinedClassVariable._in_graph_classes",
}


@cache
def fill_before_patching() -> None:
    for module, tables in _TABLES.items():
        for table in tables.split():
            with suppress(ImportError, AttributeError):
                find(f"{module}.{table}")()


def keep_filled(stack: ExitStack) -> None:
    """`init_process_group` empties two of them, and they would be filled again with our patches."""
    fill_before_patching.cache_clear()
    fill_before_patching()
    for table in _TABLES["torch._dynamo.trace_rules"].split():
        with suppress(AttributeError):
            replace(stack, f"torch._dynamo.trace_rules.{table}.cache_clear", lambda: None)
