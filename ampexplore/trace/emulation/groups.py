"""Has the ranks of a job that was meant for GPUs talk over Gloo."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ..internals.hook_points import patched
from .remarks import Remarks, asking_frame, site_of

_BACKENDS = {"cuda": "nccl", "xpu": "xccl"}


def install(stack: ExitStack, device: str, remarks: Remarks) -> None:
    if not dist.is_available() or device not in _BACKENDS:
        return

    def over_gloo(arguments: dict[str, Any]) -> None:
        arguments.pop("device_id", None)
        if _BACKENDS[device] in str(arguments.get("backend")).lower():
            arguments["backend"] = "gloo"
            arguments.pop("pg_options", None)
            remarks.add(
                f"The process group made at {{where}} uses Gloo in place of {_BACKENDS[device].upper()}.",
                site_of(asking_frame()),
            )

    def without_devices(arguments: dict[str, Any]) -> None:
        arguments.pop("device_ids", None)
        arguments.pop("output_device", None)

    for owner, name, change in (
        (dist, "init_process_group", over_gloo),
        (dist, "new_group", over_gloo),
        (dist, "barrier", without_devices),
        (DistributedDataParallel, "__init__", without_devices),
    ):
        stack.enter_context(patched(owner, name, _changing(getattr(owner, name), change)))


def _changing(stock: Any, change: Callable[[dict[str, Any]], None]) -> Any:
    @functools.wraps(stock)
    def changed(*args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(stock).bind(*args, **kwargs)
        change(bound.arguments)
        return stock(*bound.args, **bound.kwargs)

    return changed
