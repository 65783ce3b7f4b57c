"""The base of all that takes notes beside the recorder, while the eager stage runs."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Literal

import torch

from ....model.graph import Node, Stage
from ....model.recording import Recording
from ...internals.ops import Args, Kwargs, Op

if TYPE_CHECKING:
    from ...program.run import Run
    from ..calls import Steps
    from ..recorder import Recorder

ScalerMethod = Literal["scale", "unscale_", "step", "update"]
Listener = Callable[[int, Args, Kwargs, Any], None]


class Collector:
    """Subclasses are listed in `observer.COLLECTORS`. They keep no tensor alive, and read no number before `finish`."""

    def __init__(self, run: Run, recorder: Recorder, recording: Recording) -> None:
        self.run, self.recorder, self.recording = run, recorder, recording

    def hook(self, stack: ExitStack) -> None:
        """Install patches. They are process-wide, so they must ask `recorder.is_active_here()`."""

    def listener(self, op: Op) -> Listener | None:
        """What to call with its position in the log, arguments and result each time that this op has run.

        It is asked once an op. Most ops must get no listener, or recording slows down.
        """
        return None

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
