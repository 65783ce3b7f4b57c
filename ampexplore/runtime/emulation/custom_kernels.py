"""Runs, on CPU tensors, the kernels that were written in Python for the missing device."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..internals.compiler import uncompiled
from ..internals.dispatcher import DispatchKey, backend_key, has_fallback, has_python_kernel, key_set, library_for_block
from ..internals.function_mode import only_mode


def install(stack: ExitStack, device: str, to_the_cpu: TorchFunctionMode) -> None:
    """A fallback serves every op that has no kernel for the CPU, even one that is defined later.

    A kernel in C++ is never called, since it would hand the CPU's addresses to the device.
    """
    key = backend_key(device)
    keys = key_set(key)

    @uncompiled
    def fallback(op: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not has_python_kernel(op.name(), key):
            raise NotImplementedError(f"Could not run '{op.name()}' with arguments from the 'CPU' backend.")
        kernel = torch.library.get_kernel(op, key)
        with only_mode(to_the_cpu):  # Modes are off by now, and the kernel may name its device.
            return kernel.call_boxed(keys, *args, **kwargs)

    if not has_fallback(DispatchKey.CPU):  # The key has room for one.
        stack.enter_context(library_for_block("_")).fallback(fallback, "CPU")
