"""How torch chooses a tensor's device, and the host memory that it keeps for copies."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from .compat import C
from .lookup import private

# What `Module.to` calls to tell a device, a dtype and a tensor apart among its arguments.
parse_to = private("torch._C._nn._parse_to")

_default_device = private("torch.utils._device")


def factories() -> frozenset[Callable[..., Any]]:
    """The functions that make a tensor on the default device, such as `torch.zeros`."""
    return frozenset(_default_device._device_constructors())


def has_default_device() -> bool:
    return _default_device.CURRENT_DEVICE is not None


def release_pinned_memory() -> None:
    with suppress(AttributeError, RuntimeError):  # A build with no CUDA has pinned nothing.
        C._host_emptyCache()
