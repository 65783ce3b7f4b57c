"""Whether the machine has a device, found out without taking the choice of GPUs away from a script.

CUDA reads CUDA_VISIBLE_DEVICES once, at the first call of any kind. `torch.cuda.is_available()` is such a call.
"""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_known_missing: list[str] = []


@contextmanager
def known_missing(device: str) -> Iterator[None]:
    """Within the block, `is_missing` does not ask the driver again."""
    _known_missing.append(device)
    try:
        yield
    finally:
        _known_missing.pop()


def is_missing(device: str) -> bool:
    """Whether torch cannot use a device. This may start its driver."""
    return device in _known_missing or not torch.get_device_module(device).is_available()


def is_present(device: str) -> bool:
    """Whether torch can use an accelerator. If its driver has not started yet, another process is asked."""
    built_for = torch.accelerator.current_accelerator()
    if built_for is None or built_for.type != device:
        return False
    module = torch.get_device_module(device)
    if device == "mps" or module.is_initialized():
        return bool(module.is_available())
    question = f"import torch; print(torch.{device}.is_available())"
    command = [sys.executable, "-c", f"import sys; sys.path[:] = {sys.path!r}; {question}"]
    answer = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True).stdout.split()[-1:]
    if answer in (["True"], ["False"]):
        return answer == ["True"]
    return bool(module.is_available())
