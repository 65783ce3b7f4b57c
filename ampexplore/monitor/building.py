"""The part of a script before its first call of a model, where the model is built, converted and loaded."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import torch

from ..runtime.internals.hook_points import hook
from ..runtime.program.roundings import Roundings
from .open_ends import leave_forked_workers_alone
from .whole_calls import before_compiled_code


def follow_building(stack: ExitStack) -> ExitStack:
    """Note the roundings until a module or compiled code is called, or the stack that this gives is closed."""
    building = stack.enter_context(ExitStack())
    leave_forked_workers_alone()
    roundings = Roundings()
    building.callback(roundings.close)
    stack.callback(roundings.close)  # Only this thread can take it off, and another may call the first module.
    before_compiled_code(building, building.close)

    @hook(building, "torch.nn.Module.__call__")
    def call(stock: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            building.close()
        return stock(*args, **kwargs)

    return building
