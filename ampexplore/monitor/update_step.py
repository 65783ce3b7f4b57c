"""An update that has made a weight non-finite, as a step that can run again."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ..model.recording import Settings
from ..runtime.internals import frames
from ..runtime.program.program import Program
from .block import modules_here
from .optimizers import weights_of
from .playback import program_of
from .rewind import Rewind
from .step import Replayed, TrainingStep
from .tape import Entry, Tape
from .taper import frames_here

NOTE = (
    "The weights from before this update were not kept, as that would cost every step a copy. So this is one more "
    "update from the same gradients, with zero in the place of each inf and NaN."
)


class UpdateStep(TrainingStep):
    """Make it right after the optimizer has stepped, while the gradients are still there."""

    def __init__(self, step: TrainingStep, optimizer: Any, settings: Settings) -> None:
        self.number, self._optimizer, self._settings = step.number, optimizer, settings
        self._frames, self._site = frames_here()[0], frames.caller_site()
        self.rewind = Rewind(lasts=True)
        self._obstacle = step.obstacle()
        if not isinstance(optimizer, torch.optim.Optimizer):
            self._obstacle = self._obstacle or f"{type(optimizer).__name__} is no optimizer of torch's"
        try:
            if not self._obstacle:
                self._keep(step.rewind.roots)
        except RuntimeError as refusal:
            self._obstacle = str(refusal)

    def obstacle(self) -> str:
        return self._obstacle

    def program(self, without_scale: float = 1.0, with_update: bool = False) -> Program:
        tape = Tape(self._settings.device, True, self.rewind)
        tape.entries.append(Entry("update", partial(_step, self._optimizer), ((), {}), self._frames))
        return program_of(tape, modules_here(), replace(self._settings, mode="no_grad"), self._site, with_update=True)

    def losses_in(self, run: Replayed) -> list[torch.Tensor]:
        return []

    def _keep(self, roots: list[torch.nn.Module]) -> None:
        self.rewind.before_step(self._optimizer)
        for root in roots:
            self.rewind.meet_module(root)
        for weight in weights_of(self._optimizer):
            self.rewind.meet(weight)
        self.rewind.zero_nonfinite()


def _step(optimizer: Any) -> None:
    type(optimizer).step(optimizer)
