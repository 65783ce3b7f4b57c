"""A watched step of a script, which runs again as a playback of its tape."""

from __future__ import annotations

from dataclasses import replace

import torch

from ..model.recording import Settings
from ..rerun.loss_scale import with_scale, with_seeds_times
from ..runtime.internals import frames
from ..runtime.program.program import Program
from .block import modules_here
from .carried import Carried
from .playback import has_losses_of, losses_in, program_of
from .rewind import Rewind
from .step import Replayed, TrainingStep
from .tape import Tape


class TapedStep(TrainingStep):
    """One tape and its rewind. A long step is cut into several of these, which share its `number`.

    - `has_scaler`: the loss scale is a GradScaler's, and not one that the loop applies by hand.
    - `inner_scale`: the scale of gradients that the loop has taken to go on computing with them, as for a penalty.
    """

    def __init__(self, number: int, settings: Settings, carried: Carried) -> None:
        self.number = number
        self.rewind = Rewind(lasts=False, carried=carried)
        self.tape = Tape(settings.device, False, self.rewind)
        self.has_scaler = False
        self.inner_scale = 1.0
        self._settings = settings

    def obstacle(self) -> str:
        return self.tape.problem or super().obstacle()

    def can_run_forward(self) -> bool:
        return not self.tape.problem and super().can_run_forward()

    def program(self, without_scale: float = 1.0, with_update: bool = False) -> Program:
        if self.obstacle():
            self.tape.keep_only_forward()
        settings = replace(self._settings, mode="train" if self.tape.has_backward else "no_grad")
        program = program_of(self.tape, modules_here(), settings, frames.caller_site(), with_update)
        if without_scale == 1:
            return program
        if self.has_scaler:
            return with_scale(program, 1.0)
        return with_seeds_times(program, 1 / without_scale)

    def losses_in(self, run: Replayed) -> list[torch.Tensor]:
        return losses_in(run.output)

    def has_repeated(self, run: Replayed) -> bool:
        return has_losses_of(self.tape, run)
