"""Notes what a GradScaler does: its scale, and the steps that it skips."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch

from ....model.graph import Stage
from ....model.recording import ScalerStep
from ....runtime.internals.amp import overflow_flags_of, scale_of
from ....runtime.internals.dispatcher import unobserved
from .base import Collector, ScalerMethod


@dataclass(slots=True)
class _Round:
    """From one `update` to the next. The numbers stay on the device until the run is over."""

    scale: torch.Tensor
    first_node: int
    found_inf: list[torch.Tensor] | None = None


class ScalerCollector(Collector):
    def hook(self, stack: ExitStack) -> None:
        self._rounds: list[_Round] = []
        self._open: dict[int, _Round] = {}

    def after_scaler(self, method: ScalerMethod, scaler: Any) -> None:
        if method == "update":
            self._open.pop(id(scaler), None)
        elif (scale := scale_of(scaler)) is not None:
            with unobserved():
                if id(scaler) not in self._open:
                    self._open[id(scaler)] = _Round(scale.clone(), len(self.recorder.log))
                    self._rounds.append(self._open[id(scaler)])
                if method == "step":
                    self._open[id(scaler)].found_inf = [flag.clone() for flag in overflow_flags_of(scaler)]

    def finish(self, stage: Stage) -> None:
        if self.run.program.settings.fake or self.recording.evidence.device_lost:
            return
        steps = self.recording.scaler_steps = [
            ScalerStep(
                float(one.scale), None if one.found_inf is None else any(map(bool, one.found_inf)), one.first_node
            )
            for one in self._rounds
        ]
        if steps:
            scales = ", then ".join(dict.fromkeys(f"{step.scale:,.10g}" for step in steps[:1] + steps[-1:]))
            taken = [step.skipped for step in steps if step.skipped is not None]
            note = f"A GradScaler multiplied the loss by {scales}."
            if any(taken):
                note += f" It found inf or NaN and skipped {sum(taken)} of {len(taken)} optimizer steps."
            stage.notes.append(note)
