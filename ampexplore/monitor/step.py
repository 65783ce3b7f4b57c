"""What the monitor needs of a step, wherever it comes from, and what it makes of a bad one."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Generic, Protocol, TypeVar

import torch

from ..model.graph import GRADIENT_STORE
from ..model.recording import Recording
from ..runtime.program.program import Program
from .finite_checks import all_finite
from .rewind import Rewind


class Replayed(Protocol):
    """What the capture of a step gives."""

    recording: Recording
    output: Any
    exception: Exception | None


R = TypeVar("R", bound=Replayed)


class Symptom(Enum):
    """The bad fact that a step has shown. Each value says it to the user."""

    LOSS = "the loss is inf or NaN"
    GRADIENT = "a gradient is inf or NaN"
    OUTPUT = "an output is inf or NaN"
    UPDATE = "the update makes a weight inf or NaN"
    STALE = "the gradients still hold inf or NaN from an earlier step, so no update can be taken"
    STORED = "a stored tensor holds inf or NaN"
    HIDDEN = "a value overflows, and a later op hides that"
    EXCEPTION = "the script raises"
    SPIKE = "there is a spike"
    RECEIVED = "inf or NaN has come from another rank, or from the reduction over the ranks"

    @property
    def is_of_forward(self) -> bool:
        """Whether a replay of forward alone can show it."""
        return self in (Symptom.LOSS, Symptom.OUTPUT, Symptom.HIDDEN)

    @property
    def may_come_again(self) -> bool:
        """Whether a recording of the next forward and backward passes can show it."""
        return self.is_of_forward or self is Symptom.GRADIENT


class TrainingStep(ABC):
    """A step, or one of its micro-batches, with what it started from. `keeps_update`: that can run again too."""

    number: int
    rewind: Rewind
    keeps_update = False

    @abstractmethod
    def program(self, without_scale: float = 1.0, with_update: bool = False) -> Program:
        """A program that does the same again, with this loss scale taken out. With an `obstacle`, only forward."""

    @abstractmethod
    def losses_in(self, run: Replayed) -> list[torch.Tensor]:
        """The losses among what a replay has returned."""

    def obstacle(self) -> str:
        """Why it cannot run again, if so."""
        return self.rewind.obstacle()

    def can_run_forward(self) -> bool:
        return self.rewind.can_run_forward()

    def has_repeated(self, run: Replayed) -> bool:
        """Whether a replay has given the step's own losses, as far as those were kept."""
        return True

    def went_bad(self, run: Replayed) -> bool:
        """Whether a replay has inf or NaN in a loss or a gradient.

        Where there is no loss, any result of forward counts, since tokens hide the logits that they came from.
        """
        losses = self.losses_in(run)
        if not losses:
            return any(kind != "-inf" for kind in run.recording.evidence.specials.values())
        stores = (node for node in run.recording.stages["eager"].nodes if node.call.name == GRADIENT_STORE)
        return any(value.nonfinite for node in stores for value in node.outputs) or not all_finite(losses)


@dataclass(slots=True)
class Suspect:
    """A step that seems to have gone wrong. `scale` is what its loss was multiplied by, and `words` tell of a spike.

    `may_wait`: its autograd graph is still in memory, so there will be more room after backward.
    `is_hunch`: nothing bad was seen, so it is a fault only if a replay shows one.
    """

    step: TrainingStep
    symptom: Symptom
    scale: float = 1.0
    words: str = ""
    may_wait: bool = False
    is_hunch: bool = False

    @property
    def may_be_scale_search(self) -> bool:
        """Whether a loss scale may be all that is to blame. A healthy scaler overflows now and then."""
        return self.symptom in (Symptom.GRADIENT, Symptom.LOSS) and self.scale > 1


class ShownBy(Enum):
    """What shows the cause of a fault."""

    RECORDING = auto()  # `observed`, which settles any doubt that a replay has left.
    REPLAY = auto()  # `run`.
    WORDS = auto()  # There is no capture, and the fault's own words and `notes` say all, as for stale gradients.
    NOTHING = auto()  # `doubt` says why.


@dataclass(slots=True)
class Fault(Generic[R]):
    """The first step that went wrong, and what shows its cause.

    - `run`: a replay of it. `observed`: failing that, a recording of a real step that has the fault.
    - `doubt`: why no replay shows the cause.
    - `notes`: how `run` or `observed` differs from the step. With neither, the cause or what to do about it.
    - `is_dated`: it came in this very step, and not at some time up to it. `has_update`: `run` holds the update.
    """

    step: int
    symptom: Symptom
    words: str
    run: R | None = None
    observed: Recording | None = None
    doubt: str = ""
    notes: list[str] = field(default_factory=list)
    is_dated: bool = True
    has_update: bool = False

    @property
    def sentence(self) -> str:
        return f"{'At' if self.is_dated else 'By'} step {self.step:,}, {self.words}."

    @property
    def shown_by(self) -> ShownBy:
        if self.observed is not None:
            return ShownBy.RECORDING
        if self.doubt:
            return ShownBy.NOTHING
        return ShownBy.WORDS if self.run is None else ShownBy.REPLAY

    @property
    def is_explained(self) -> bool:
        """Whether its cause is known. There may be no capture of it all the same."""
        return self.shown_by is not ShownBy.NOTHING
