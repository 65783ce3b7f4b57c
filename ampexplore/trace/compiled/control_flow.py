"""`torch.cond` and its kin need dynamo, even in eager mode, to find what their branches close over."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from ..internals.compat import patched
from ..internals.frames import in_torch_file


def compiling_for_torch(absent: Callable[[], AbstractContextManager[Any]]) -> AbstractContextManager[None]:
    """Lets torch's own calls of `torch.compile` work in a run that is forced to be eager.

    `absent` takes the caller's torch-function mode off meanwhile.
    """
    stock = torch.compile

    def compile_for_torch(*args: Any, **kwargs: Any) -> Any:
        compiled = stock(*args, **kwargs)
        if not in_torch_file(sys._getframe(1).f_code.co_filename, "_higher_order_ops/", "nn/attention/"):
            return compiled

        def run(*args: Any, **kwargs: Any) -> Any:
            from .isolation import compiling_apart

            with absent(), compiling_apart(), torch.compiler.set_stance("default"):
                return compiled(*args, **kwargs)

        return run

    return patched(torch, "compile", compile_for_torch)
