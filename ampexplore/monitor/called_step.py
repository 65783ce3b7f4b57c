"""A step of `ax.watch`: one call of the watched code, which runs again as a call of the same code."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ..runtime.emulation import emulated_devices
from ..runtime.internals.dispatcher import unobserved
from ..runtime.internals.ops import Args, Kwargs
from ..runtime.internals.structures import map_tensors
from ..runtime.program import request
from ..runtime.program.global_state import GlobalState
from ..runtime.program.program import Program
from .rewind import Rewind
from .rewound_program import RewoundProgram
from .step import Replayed, TrainingStep


class CalledStep(TrainingStep):
    """Keeps a copy of the arguments, and the random and autocast state that the call starts from.

    `seed` is the gradient that backward has given its loss, with any scale in it.
    """

    def __init__(
        self, number: int, fn: Any, args: Args, kwargs: Kwargs, device: str, rewind: Rewind, has_loss: bool
    ) -> None:
        self.number = number
        self.rewind = rewind
        self.seed = 1.0
        self._fn = fn
        self._has_loss = has_loss
        self._rules = next(iter(emulated_devices), None)  # As under `ampexplore run --rules`.
        self._dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        with torch.autocast(device, enabled=False) if self._dtype else nullcontext():  # A replay opens its own region.
            self._global_state = GlobalState(device)
        with unobserved():
            self._args, self._kwargs = _copied((args, kwargs))
        rewind.meet_generators((*args, *kwargs.values()))

    def program(self, without_scale: float = 1.0, with_update: bool = False) -> Program:
        trains = self._has_loss and not self.obstacle()
        with self.rewind.restored():
            plain = request.prepare(
                self._fn,
                self._args,
                self._kwargs,
                dtype=self._dtype,
                mode="train" if trains else "no_grad",
                rules=self._rules,
                loss=loss_in if trains else None,
                loss_scale=self.seed / without_scale,
                autocast=self._dtype is not None,
            )
        return RewoundProgram(**vars(replace(plain, global_state=self._global_state)), rewind=self.rewind)

    def losses_in(self, run: Replayed) -> list[torch.Tensor]:
        return [loss_in(run.output)] if self._has_loss else []


def loss_in(output: Any) -> torch.Tensor:
    """The output itself, its `loss` entry, or its first scalar, preferring those that need a gradient."""
    parts: Iterable[Any]
    if isinstance(output, Mapping):
        entry = output.get("loss")
        parts = output.values()
    else:
        entry = getattr(output, "loss", None)
        parts = output if isinstance(output, (tuple, list)) else ()
    trained_first = sorted(parts, key=lambda part: not getattr(part, "requires_grad", False))
    for candidate in (output, entry, *trained_first):
        if isinstance(candidate, torch.Tensor) and candidate.is_floating_point() and candidate.numel() == 1:
            return candidate
    got = f"a tensor of shape {tuple(output.shape)}" if isinstance(output, torch.Tensor) else type(output).__name__
    raise TypeError(
        f"ax.watch found no scalar loss in what the code returned ({got}). Watch a function that computes it, "
        "as in ax.watch(lambda x, y: criterion(model(x), y))."
    )


def _copied(inputs: Any) -> Any:
    """The inputs with a copy of each tensor but the weights. A loader may fill the same tensors with the next batch."""
    copies: dict[int, torch.Tensor] = {}

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        if isinstance(tensor, nn.Parameter):
            return tensor
        if id(tensor) not in copies:
            copies[id(tensor)] = tensor.detach().clone().requires_grad_(tensor.requires_grad)
        return copies[id(tensor)]

    return map_tensors(copy, inputs, objects=0)
