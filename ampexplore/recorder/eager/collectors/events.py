"""Notes when, and from which line, the code calls custom Functions, backward, scalers and optimizers."""

from __future__ import annotations

import inspect
import sys
from contextlib import ExitStack
from itertools import islice, takewhile
from typing import Any

import torch
from torch.optim import optimizer as optimizers

from ....model.evidence import Event, EventKind, FunctionCall, Method
from ....model.graph import Node, Site, Stage
from ....model.repair import PASTED_FRAMES
from ....runtime.internals import decorators, frames
from ....runtime.internals.ops import Args
from ....runtime.program.run import Run
from ..calls import Steps
from .base import Collector, ScalerMethod

_STEP = inspect.unwrap(torch.amp.GradScaler.step).__code__


class EventCollector(Collector):
    def hook(self, stack: ExitStack) -> None:
        self._methods: dict[type, tuple[Method | None, Method | None]] = {}
        stack.callback(optimizers.register_optimizer_step_pre_hook(lambda *_: self._event("optimizer")).remove)

    def on_function(self, node: Node, function: type[torch.autograd.Function], args: Args) -> None:
        if not node.op.endswith(".forward"):
            return
        if function not in self._methods:
            self._methods[function] = (
                decorators.read_method(function.forward),
                decorators.read_method(function.backward),
            )
        forward, backward = self._methods[function]
        if forward:
            has_ctx = function.setup_context is torch.autograd.Function.setup_context
            dtypes = tuple(value.dtype for value in node.inputs)
            position = len(self.recorder.log)
            call = FunctionCall(
                function.__name__, forward, backward, has_ctx, position, node.autocast, dtypes, node.call.site
            )
            self.recording.evidence.functions.append(call)

    def before_scaler(self, method: ScalerMethod, scaler: torch.amp.GradScaler) -> None:
        # `step` calls `unscale_` itself.
        if scaler.is_enabled() and not any(f.f_code is _STEP for f in islice(frames.outward(sys._getframe()), 8)):
            self._event(method)

    def on_backward(self, steps: Steps) -> None:
        if self.recorder.calls.step() is None:
            self.recording.evidence.events.append(Event("backward", len(self.recorder.log), calling_site()))

    def finish(self, stage: Stage) -> None:
        methods = [method for pair in self._methods.values() for method in pair if method]
        places: list[Any] = [*self.recording.evidence.events, *methods, *(m.decorator for m in methods if m.decorator)]
        frames.add_sources({place.site for place in places}, self.recording.sources)

    def _event(self, kind: EventKind) -> None:
        if self.recorder.is_active_here():
            self.recording.evidence.events.append(Event(kind, len(self.recorder.log), calling_site()))


def calling_site() -> Site | None:
    """None where the capture itself, and not the code, makes the call."""
    within = takewhile(lambda frame: frame.f_code is not Run.attempt.__code__, frames.outward(sys._getframe(1)))
    return frames.pick_sites(
        (f.f_code.co_filename, f.f_lineno) for f in within if f.f_code.co_name not in PASTED_FRAMES
    )[0]
