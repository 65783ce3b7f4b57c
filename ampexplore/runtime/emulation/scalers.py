"""Makes a GradScaler for the missing device scale CPU tensors."""

from __future__ import annotations

import weakref
from contextlib import ExitStack
from typing import Any

import torch

from ..internals.amp import device_of, initial_scale_of, is_enabled
from ..internals.hook_points import hook, refill_on_close
from .presence import is_missing
from .remarks import Remarks, asking_frame, site_of
from .source_arguments import UNKNOWN, Arguments, of_stored

_NUMBERS = ("init_scale", "growth_factor", "backoff_factor", "growth_interval")
_METHODS = ("scale", "unscale_", "step", "update", "get_scale", "is_enabled", "state_dict", "load_state_dict")

# The arguments of scalers that were made before a capture: later runs may start from other frames.
_asked: weakref.WeakKeyDictionary[Any, Arguments] = weakref.WeakKeyDictionary()


def install(stack: ExitStack, device: str, remarks: Remarks) -> None:
    scaler, init = torch.amp.GradScaler, torch.amp.GradScaler.__init__

    @hook(stack, "torch.amp.GradScaler.__init__")
    def init_on_cpu(stock: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        wanted = args[0] if args else kwargs.pop("device", "cuda")
        stock(self, "cpu" if str(wanted).partition(":")[0] == device else wanted, *args[1:], **kwargs)

    def turn_back_on(self: Any) -> None:
        if self not in _asked:
            _asked[self] = of_stored(scaler, self) or {}
        enabled = _asked[self].get("enabled", UNKNOWN)
        if not enabled:
            return
        refill_on_close(stack, vars(self))
        given = {name: _asked[self].get(name, UNKNOWN) for name in _NUMBERS}
        known = {name: value for name, value in given.items() if value is not UNKNOWN}
        init(self, "cpu", **known)
        if enabled is UNKNOWN or known != given:
            remarks.add(
                "The GradScaler used at {where} was made before the capture, where it is off for want of a GPU, "
                "and its source does not tell all of its arguments. "
                f"It ran at a scale of {initial_scale_of(self):,.10g}.",
                site_of(asking_frame()),
            )

    def turning_on(method: Any, self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not is_enabled(self) and device_of(self) == "cuda":
            turn_back_on(self)
        return method(self, *args, **kwargs)

    if device == "cuda" and is_missing(device):
        for name in _METHODS:
            hook(stack, f"torch.amp.GradScaler.{name}")(turning_on)
