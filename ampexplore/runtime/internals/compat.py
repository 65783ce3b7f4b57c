"""What differs among the supported versions of torch, and constants that many features share."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch

from ...model.dtypes import HALVES

# For this folder alone. The stubs of torch._C lack much of what is used here.
C: Any = torch._C

# Both are missing from torch 2.11.
redispatch_function: Callable[..., Any] | None = getattr(torch.overrides, "redispatch_function", None)
HAS_ISOLATE_RECOMPILES = "isolate_recompiles" in inspect.signature(torch.compile).parameters

BACKWARD_CALLS = (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad)
Generator: Any = C.Generator  # `torch.Generator` is ours while a device is imitated.
GENERATED_FOR_OP = "GeneratedBackwardFor_"  # Begins the name of the Function behind `register_autograd`.
FLOAT8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
HALF_DTYPES: tuple[torch.dtype, ...] = tuple(getattr(torch, name) for name in HALVES)
NARROW_DTYPES = (*HALF_DTYPES, *FLOAT8_DTYPES)


def never_compile(function: Any, nor_its_callees: bool = True) -> bool:
    """Have dynamo start no graph in a function, at no cost for each call. False if it cannot."""
    try:
        from torch._dynamo.types import FrameAction, FrameExecStrategy

        skip = FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP if nor_its_callees else FrameAction.DEFAULT)
        C._dynamo.eval_frame.set_code_exec_strategy(function.__code__, skip)
    except (ImportError, AttributeError):
        return False
    return True
