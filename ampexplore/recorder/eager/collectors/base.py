"""The base of all that takes notes beside the recorder, while the eager stage runs."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any, Literal, Protocol

import torch

from ....model.graph import Node, Stage, Value
from ....model.recording import Recording
from ....runtime.autocast.kernels import AutocastKernels
from ....runtime.internals.ops import Args, Kwargs, Op
from ....runtime.program.run import Run
from ..arguments import Arguments
from ..calls import Calls, Steps
from ..log import Log
from ..values import Values

ScalerMethod = Literal["scale", "unscale_", "step", "update"]
Listener = Callable[[int, Args, Kwargs, Any], None]


class RecorderState(Protocol):
    """What a collector may ask of the recorder, whose docstring describes these."""

    log: Log
    values: Values
    calls: Calls
    kernels: AutocastKernels
    arguments: Arguments
    returned: list[tuple[str, Value]]
    cached_weights: dict[str, tuple[Any, object]]

    def is_active_here(self) -> bool: ...

    def optional(self, feature: str) -> AbstractContextManager[None]: ...


class Collector:
    """Subclasses are listed in `observer.COLLECTORS`. They keep no tensor alive, and read no number before `finish`."""

    def __init__(self, run: Run, recorder: RecorderState, recording: Recording) -> None:
        self.run, self.recorder, self.recording = run, recorder, recording

    def hook(self, stack: ExitStack) -> None:
        """Install patches. They are process-wide, so they must ask `recorder.is_active_here()`."""

    def listener(self, op: Op) -> Listener | None:
        """What to call with its position in the log, arguments and result each time that this op has run.

        It is asked once an op. Most ops must get no listener, or recording slows down.
        """
        return None

    def before_write(self, at: int, op: Op, args: Args, kwargs: Kwargs) -> None:
        """An op that writes into its operands is about to run, and to take this position in the log."""

    def on_reuse(self, node: Node, operands: list[torch.Tensor]) -> None:
        """An op has read a cast from autocast's cache."""

    def on_raise(self, node: Node, args: Args, kwargs: Kwargs) -> None:
        """An op or a call has raised."""

    def on_function(self, node: Node, function: type[torch.autograd.Function], args: Args) -> None:
        """A custom Function's forward or backward is about to run. Its node gets an id when it ends."""

    def before_scaler(self, method: ScalerMethod, scaler: torch.amp.GradScaler) -> None:
        """A method of a GradScaler is about to run."""

    def after_scaler(self, method: ScalerMethod, scaler: torch.amp.GradScaler) -> None:
        """It has returned."""

    def on_backward(self, steps: Steps) -> None:
        """The engine is about to run these autograd nodes."""

    def finish(self, stage: Stage) -> None:
        """The run is over and not yet undone; ranges, names and module paths are filled in."""
