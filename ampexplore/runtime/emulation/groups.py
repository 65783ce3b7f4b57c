"""Has the ranks of a job that was meant for GPUs talk over Gloo."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch.distributed as dist

from ..internals.hook_points import hook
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

    hook(stack, "torch.distributed.init_process_group")(partial(_call_changed, over_gloo))
    hook(stack, "torch.distributed.new_group")(partial(_call_changed, over_gloo))
    hook(stack, "torch.distributed.barrier")(partial(_call_changed, without_devices))
    hook(stack, "torch.nn.parallel.DistributedDataParallel.__init__")(partial(_call_changed, without_devices))


def _call_changed(change: Callable[[dict[str, Any]], None], stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    bound = inspect.signature(stock).bind(*args, **kwargs)
    change(bound.arguments)
    return stock(*bound.args, **bound.kwargs)
