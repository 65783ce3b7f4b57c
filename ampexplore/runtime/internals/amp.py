"""The state of a GradScaler and of an autocast region."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from .dispatcher import unobserved
from .lookup import private

is_any_autocast_enabled = private("torch._C._is_any_autocast_enabled")


def is_enabled(thing: Any) -> bool:
    """Whether a `torch.autocast` or a scaler is on, by its own flag. A scaler's method may have been patched."""
    return thing._enabled


def set_enabled(thing: Any, enabled: bool) -> None:
    """Turn a region or a scaler on or off, after it has been made."""
    thing._enabled = enabled


def device_of(scaler: Any) -> str:
    return scaler._device


def scale_of(scaler: Any) -> torch.Tensor | None:
    """A scaler's own tensor, which can be kept without waiting for the device. None until it has scaled a loss."""
    return getattr(scaler, "_scale", None)


def set_scale(scaler: Any, scale: float) -> Callable[[], None]:
    """Have a scaler go on from this scale, and return a function that takes that back."""
    before = {name: vars(scaler).get(name) for name in ("_scale", "_init_scale")}
    scaler._init_scale = scale
    if scale_of(scaler) is not None:
        with unobserved():
            scaler._scale = scaler._scale.new_full((), scale)
    return partial(vars(scaler).update, before)


def initial_scale_of(scaler: Any) -> float:
    return scaler._init_scale


def overflow_flags_of(scaler: Any) -> list[torch.Tensor]:
    """What a scaler has found since its last update: for each optimizer and device, 1 if a gradient was not finite."""
    states = scaler._per_optimizer_states.values()
    return [flag for state in states for flag in state["found_inf_per_device"].values()]
