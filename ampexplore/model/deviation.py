"""How far one result of a step is from its reference, and how far it may be."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

from .thresholds import RUINED_OUTPUT, TIMES_JITTER

# "gradients" are all of them together, and "row" is an output's worst.
ResultKind = Literal["output", "row", "gradient", "gradients", "change"]
Mismatch = Literal["", "shape", "missing", "nonfinite"]


@dataclass(slots=True, frozen=True)
class Deviation:
    """Of the result of this `kind` and `name`. The figures are relative L2 distances.

    - `allowed`: what the rounding of healthy code explains.
    - `tolerance`: beyond it, an error that is not allowed is grave.
    - `mismatch`: why the error is infinite. "nonfinite" is an inf or a NaN that only one side has.
    - `is_noise`: the reference is zero but for rounding, so no finite error says anything.
    - `spread`: how far a jitter of one rounding moves the reference, if that was measured.
    """

    kind: ResultKind
    name: str
    error: float
    allowed: float
    tolerance: float
    mismatch: Mismatch = ""
    is_noise: bool = False
    spread: float = 0.0

    @property
    def key(self) -> tuple[ResultKind, str]:
        """What is the same for one result in two runs."""
        return self.kind, self.name

    @property
    def is_off(self) -> bool:
        return self.error > self.allowed and (bool(self.mismatch) or not self.is_noise)

    @property
    def is_grave(self) -> bool:
        return self.is_off and self.error > self.tolerance

    @property
    def is_tolerable(self) -> bool:
        """Whether the error can be lived with if it is spread out: it is mild, or the code is just that sensitive."""
        is_ruined = self.kind in ("output", "row") and self.error > RUINED_OUTPUT
        return not self.is_grave or (self.error <= TIMES_JITTER * self.spread and not is_ruined)

    @property
    def excess(self) -> float:
        """The error as a multiple of what is allowed."""
        if self.is_noise and not self.mismatch:
            return 0.0
        return self.error / self.allowed if self.allowed < math.inf else 0.0
