"""`torch.cond` and its kin need dynamo, even in eager mode, to find what their branches close over."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch

from .frames import in_torch_file, outward, owner
from .hook_points import hook


def compiling_for_torch(stack: ExitStack, absent: Callable[[], AbstractContextManager[Any]]) -> None:
    """Lets torch's own calls of `torch.compile` work in a run that is forced to be eager.

    `absent` takes the caller's torch-function mode off meanwhile.
    """

    @hook(stack, "torch.compile")
    def compile_for_torch(stock: Any, /, *args: Any, **kwargs: Any) -> Any:
        compiled = stock(*args, **kwargs)
        files = (frame.f_code.co_filename for frame in outward(sys._getframe()))
        if not in_torch_file(
            next(file for file in files if owner(file) != "ours"), "_higher_order_ops/", "nn/attention/"
        ):
            return compiled

        def run(*args: Any, **kwargs: Any) -> Any:
            from .dynamo_isolation import compiling_apart

            with absent(), compiling_apart(), torch.compiler.set_stance("default"):
                return compiled(*args, **kwargs)

        return run
