"""Compiled autograd, which captures a backward pass as a graph."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from torch._dynamo import compiled_autograd

from .compat import C
from .hook_points import replace


def is_compiled_autograd_on() -> bool:
    return getattr(compiled_autograd, "compiled_autograd_enabled", False)


def is_in_compiled_backward() -> bool:
    """Whether a graph that it has captured is running."""
    return compiled_autograd.in_compiled_autograd_region


def compiled_autograd_on(compiler: Callable[..., Any]) -> AbstractContextManager[Any]:
    """Within the block, each backward pass is captured with static shapes, and its graph given to `compiler`."""
    return compiled_autograd._enable(compiler, dynamic=False)


def keep_cache_apart(stack: ExitStack) -> None:
    """When `stack` closes, its count of graphs is as it was, and so is its cache if that was empty."""
    cache = C._dynamo.compiled_autograd
    # The cache can only be cleared whole, so where the user has entries, ours stay, out of their reach.
    if cache.is_cache_empty():
        stack.callback(cache.clear_cache)
    replace(stack, "torch._dynamo.compiled_autograd.COMPILE_COUNTER", _copy_of(compiled_autograd.COMPILE_COUNTER))


def _copy_of(counter: Any) -> Any:
    return type(counter)(int(re.sub(r"\D", "", repr(counter))))
