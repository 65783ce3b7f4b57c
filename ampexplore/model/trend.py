"""How the loss and the headroom went over the steps of a run."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple


class Sample(NamedTuple):
    """The value of a module's own ops that was nearest to its dtype's limit. `headroom` counts the doublings left."""

    step: int
    module: str
    dtype: str
    max_abs: float
    headroom: float
    call: str
    file: str | None
    line: int | None


@dataclass(slots=True)
class Trend:
    """The `losses` of the latest steps, by their numbers, and the `headroom` of some steps before.

    `step` is the one that went wrong.
    """

    losses: list[tuple[int, float]] = field(default_factory=list)
    headroom: list[Sample] = field(default_factory=list)
    step: int | None = None
