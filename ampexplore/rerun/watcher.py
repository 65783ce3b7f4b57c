"""What follows the calls of a rerun, so that they can be paired with those of another."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import torch
from torch.optim import optimizer as optimizers

from ..model.accuracy import CallSite
from ..model.op_names import CAST_CALLS
from ..model.recording import Recording
from ..model.sequences import Occurrences
from ..recorder.eager.calls import call_name
from ..runtime.internals.ops import Args, Kwargs, Op, tensors_among
from ..runtime.internals.transforms import is_in_transform
from ..runtime.memory.room import Room
from ..runtime.program.undo import Undo
from .custom_functions import FunctionApply
from .device_bound import forward_kernels_in, kernels_in
from .plan import Format
from .sites import Locator, in_backward
from .upcast import targets

_BACKWARD_CALLS = ("backward", "grad")
_CASTS = CAST_CALLS | {"contiguous"}


class Watcher:
    """Follows a run under any plan. The n-th call of a site on its `path` is the twin of the n-th in another run."""

    sees_into_transforms = False  # Tensors within `vmap` and its kin must be unwrapped to be looked at.

    def __init__(self, locator: Locator) -> None:
        self.path: list[CallSite] = []
        self.locator = locator
        self._counts: Occurrences[CallSite] = Occurrences()
        self._is_optimizing = False

    def prepare(self, recording: Recording, room: Room, undo: Undo) -> None:
        """The run is about to start."""

    def hook(self, stack: ExitStack) -> None:
        def setting(state: bool) -> Any:
            return lambda *_: setattr(self, "_is_optimizing", state)

        stack.callback(optimizers.register_optimizer_step_pre_hook(setting(True)).remove)
        stack.callback(optimizers.register_optimizer_step_post_hook(setting(False)).remove)

    def call(self, run: Format, func: Any, args: Args, kwargs: Kwargs) -> Any:
        raise NotImplementedError

    def function(self, run: Format, func: FunctionApply, args: Args, kwargs: Kwargs) -> Any:
        """Make the call of a custom Function. The calls within it come to `call`."""
        return run(func, args, kwargs)

    def before_op(self, op: Op, args: Args, kwargs: Kwargs, tensors: list[torch.Tensor]) -> None:
        """An operator that is no view is about to run."""

    def note_outputs(self, outputs: dict[str, torch.Tensor]) -> None:
        """The run has ended with these, which are still where it made them."""

    def follows(self, func: Any) -> bool:
        name = getattr(func, "__name__", "")
        if name in ("__get__", "__set__", *_BACKWARD_CALLS) or self._is_optimizing or in_backward():
            return False
        return self.sees_into_transforms or not is_in_transform()

    def step(self, func: Any) -> tuple[CallSite, int]:
        site = self.locator.locate(call_name(func)).site
        if site.call not in _CASTS:  # Code often asks for a dtype before it casts.
            self.path.append(site)
        return site, self._counts.number(site)


def results_of(func: Any, args: Args, kwargs: Kwargs, result: Any) -> list[torch.Tensor]:
    return targets(func, args, kwargs) if result is None else tensors_among([result])


class KernelWatcher(Watcher):
    """Takes a custom Function whose forward is a kernel as one call, since the calls within it do not show its work."""

    def __init__(self, locator: Locator) -> None:
        super().__init__(locator)
        self._is_in_kernel = False

    def prepare(self, recording: Recording, room: Room, undo: Undo) -> None:
        self.kernels = kernels_in(recording)
        self._forward_kernels = forward_kernels_in(recording)

    def function(self, run: Format, func: FunctionApply, args: Args, kwargs: Kwargs) -> Any:
        if func.__name__ not in self._forward_kernels or not self.follows(func):
            return run(func, args, kwargs)

        def as_one(func: Any, args: Args, kwargs: Kwargs) -> Any:
            self._is_in_kernel = True
            try:
                return run(func, args, kwargs)
            finally:
                self._is_in_kernel = False

        return self.call(as_one, func, args, kwargs)

    def follows(self, func: Any) -> bool:
        return not self._is_in_kernel and super().follows(func)
