"""Torch lists its own functions and classes once per process, and must not list what we patch them with."""

from __future__ import annotations

import importlib
from contextlib import suppress
from functools import cache, reduce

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
                reduce(getattr, table.split("."), importlib.import_module(module))()  # type: ignore[operator]
