"""A step that went non-finite, and what a replay of it shows."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from ..analysis import checks
from ..model.graph import GRADIENT_STORE
from ..model.recording import Recording
from ..runtime.program.snapshot import StepSnapshot
from .finite_checks import all_finite, loss_in


class Replayed(Protocol):
    recording: Recording
    output: Any
    exception: Exception | None


R = TypeVar("R", bound=Replayed)


@dataclass(slots=True)
class Suspect:
    """A step whose loss, gradient or output went non-finite, as `what` says, or that had a `spike`.

    `seed` is the gradient that its loss was given, of which `scale` is any scaler's.
    """

    step: int
    snapshot: StepSnapshot
    what: str
    seed: float
    scale: float | None
    beside_its_graph: bool
    spike: str = ""

    @property
    def may_be_probe(self) -> bool:
        return self.what == "gradient" and (self.scale or 1) > 1


def went_bad(run: Replayed) -> bool:
    if run.exception:
        return True
    if run.recording.settings.mode != "train":
        return any(kind != "-inf" for kind in run.recording.evidence.specials.values())
    nodes = run.recording.stages["eager"].nodes
    stored = (value for node in nodes if node.call.name == GRADIENT_STORE for value in node.outputs)
    return any(value.nonfinite for value in stored) or not all_finite([loss_in(run.output)])


def cause(run: Replayed) -> list[tuple[Any, ...]]:
    return [(found.check, found.file, found.line, found.phase) for found in checks.findings(run.recording)[:1]]
