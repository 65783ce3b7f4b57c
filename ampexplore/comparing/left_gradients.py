"""Follows what a step does to `.grad` around its own backward, such as clearing, clipping or dividing it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from ..model.sketches import GRAD, SketchedRun
from ..rerun.changes import Stored
from ..rerun.stand_ins import StandIns
from ..runtime.internals.storage import storage_of
from ..runtime.memory import host
from ..runtime.program.names import Names
from ..runtime.stats.distance import Later, squares_later
from ..runtime.stats.ranges import has_plain_values
from .state import Ended, Write, copy_on_host, is_followed


class LeftGradients:
    """A weight's `.grad` is taken as an optimizer was last given it, and otherwise as the run ends.

    So it makes no difference whether a step clears its gradients first or last.
    """

    def __init__(self, names: Names, stand_ins: StandIns | None) -> None:
        self._names, self._stand_ins = names, stand_ins
        self._owners: dict[StorageWeakRef, str] = {}  # The names of the weights whose `.grad` the code has read.
        self._edits: dict[str, Write] = {}
        self._left: dict[str, Ended] = {}
        self._earlier: list[Later[float]] | None = None
        self._remain = False

    def before_backward(self) -> None:
        if self._earlier is None:
            gradients = [gradient for _, gradient in self._weights() if gradient is not None]
            self._earlier = [squares_later(gradient) for gradient in gradients if has_plain_values(gradient)]

    def note_read(self, weight: torch.Tensor, gradient: torch.Tensor | None) -> None:
        if gradient is not None and (storage := storage_of(gradient)) is not None:
            self._owners[StorageWeakRef(storage)] = self._name_of(weight)

    def note_set(self, weight: torch.Tensor, write: Write) -> None:
        self._edits[self._name_of(weight)] = write

    def before_write(self, tensor: torch.Tensor, write: Write) -> None:
        storage = storage_of(tensor) if self._owners else None
        if storage is not None and (name := self._owners.get(StorageWeakRef(storage))):
            self._edits[name] = write

    def note_step(self, gradients: list[tuple[torch.Tensor, torch.Tensor | None]], optimizer: Any) -> None:
        """Of these weights. A GradScaler leaves it to a fused optimizer to divide by the scale."""
        scale = getattr(optimizer, "grad_scale", None)
        for weight, gradient in gradients:
            if gradient is not None and scale is not None:
                gradient = gradient / scale.to(gradient.device)
            self._take(weight, gradient)

    def end(self) -> None:
        for weight, gradient in self._weights() if self._earlier is not None else ():
            self._remain |= gradient is not None
            if self._name_of(weight) not in self._left:
                self._take(weight, gradient)

    def add_to(self, run: SketchedRun, keeps_whole: bool) -> None:
        """Call it once the run is over."""
        host.wait_for_copies()
        run.values += [ended.sketch(keeps_whole) for ended in self._left.values()]
        run.earlier_gradients = math.sqrt(sum(read() for read in self._earlier or ()))
        run.clears_gradients = not self._remain
        self._left.clear()

    def _weights(self) -> Iterator[tuple[torch.Tensor, torch.Tensor | None]]:
        """Those that train, each with its gradient."""
        for weight, _ in self._names.named():
            if weight.requires_grad and weight.is_leaf and self._names.of(weight)[1] == "parameter":
                yield weight, self._stand_ins.gradient_of(weight) if self._stand_ins else weight.grad

    def _take(self, weight: torch.Tensor, gradient: torch.Tensor | None) -> None:
        name = self._name_of(weight)
        stored = Stored(name + GRAD, weight if gradient is None else gradient, name)
        if name and is_followed(stored):
            values = None if gradient is None else copy_on_host(gradient)
            self._left[name] = Ended(stored._replace(tensor=weight), self._edits.get(name), None, values)

    def _name_of(self, weight: torch.Tensor) -> str:
        return self._names.of(self._stand_ins.original(weight) if self._stand_ins else weight)[0]
