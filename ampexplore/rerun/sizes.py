"""How much memory a recorded step takes, and so how much a run of it in float32 will."""

from __future__ import annotations

from typing import NamedTuple

from ..model.dtypes import HALVES
from ..model.graph import GRADIENT_STORE, WEIGHT_ROLES
from ..model.recording import Recording


class StepSizes(NamedTuple):
    """Of a recorded step, in bytes. `stored_in_float32` counts only the weights that are narrower."""

    stored: int
    stored_in_float32: int
    gradients_in_float32: int
    saved: int
    largest: int

    @property
    def step(self) -> int:
        return self.stored + self.saved + 2 * self.largest

    @property
    def beyond_the_weights(self) -> int:
        """The least that a float32 run needs beside a mixed run's gradients, if all stays in one place."""
        return self.stored_in_float32 + 2 * self.gradients_in_float32 + 2 * max(self.saved, self.largest)


def step_sizes(recording: Recording) -> StepSizes:
    stage = recording.stages["eager"]
    weights = {v.name: v for node in stage.nodes for v in node.inputs if v.role in WEIGHT_ROLES}.values()
    gradients = (v for node in stage.nodes if node.call.name == GRADIENT_STORE for v in node.outputs)
    return StepSizes(
        stored=sum(value.nbytes or 0 for value in weights),
        stored_in_float32=sum(4 * (value.numel or 0) for value in weights if value.dtype in HALVES),
        gradients_in_float32=sum(4 * (value.numel or 0) for value in gradients),
        saved=sum(saved.nbytes for saved in stage.kept if not saved.role),
        largest=max((value.nbytes or 0 for node in stage.nodes for value in node.outputs), default=0),
    )
