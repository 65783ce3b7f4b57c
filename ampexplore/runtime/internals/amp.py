"""The state of a GradScaler and of an autocast region."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from .dispatcher import unobserved


def is_enabled(region: Any) -> bool:
    """Whether a `torch.autocast` turns autocast on."""
    return region._enabled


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
