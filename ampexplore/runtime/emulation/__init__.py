"""Lets code that was written for an accelerator run as it is on the CPU."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache

from ...errors import resting_on_torch
from ..internals import dynamo_tables
from ..internals.compiler import aot_settings
from .remarks import Remarks

emulated_devices: dict[str, Remarks] = {}


@contextmanager
def emulating(device: str) -> Iterator[Remarks]:
    """Tensors, autocast regions, scalers and generators that are meant for `device` go to the CPU.

    It changes no cast list. It may be nested, and gives what could not be honoured meanwhile.
    """
    if outer := emulated_devices.get(device):
        with outer.from_now_on() as remarks:
            yield remarks
        return
    with ExitStack() as stack:
        dynamo_tables.keep_filled(stack)
        remarks = emulated_devices[device] = Remarks(device)
        stack.callback(emulated_devices.pop, device)
        # Its key knows nothing of us, so a graph that the code compiles now would be served to a real run.
        stack.enter_context(_without_autograd_cache(device))
        with resting_on_torch(f"rules={device!r}"):
            from . import groups, regions, runtime, scalers, tensors

            for part in (regions, scalers, runtime, groups, tensors):
                part.install(stack, device, remarks)
        yield remarks


@cache
def _without_autograd_cache(device: str) -> AbstractContextManager[None]:
    """Made once for each device, since every patch leaves a context variable behind."""
    patch: AbstractContextManager[None] = aot_settings(enable_autograd_cache=False, enable_remote_autograd_cache=False)
    return patch
