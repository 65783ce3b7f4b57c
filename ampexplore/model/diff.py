"""Where two runs of the code disagree."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from .graph import Phase, Site

DifferenceKind = Literal["error", "nonfinite", "dtype", "cast"]


@dataclass(slots=True, frozen=True)
class Behaviour:
    """What one call did on one side. Only floating-point dtypes are listed.

    - `takes`: the dtypes of its operands, before autocast. `gives`: those of its results.
    - `dtype`: the narrowest that it computed in.
    - `autocast`: the dtype of the region in force.
    - `nonfinite`: how many of its results are inf or NaN; None where no real values were seen.
    """

    node_id: str | None
    site: Site | None
    takes: tuple[str, ...] = ()
    dtype: str | None = None
    gives: tuple[str, ...] = ()
    autocast: str | None = None
    nonfinite: int | None = None
    error: str | None = None


@dataclass(slots=True)
class Difference:
    """One call that the two sides treat differently. `a` or `b` is None where that side has no such call.

    - `kind`: one side raises ("error"), or has inf or NaN ("nonfinite"); the call computes in or returns
      another "dtype"; or only a "cast" differs.
    - `call`: what the user wrote. With `derived`, this is about autograd's own backward of that call.
    - `cause`: the position of the difference that this one follows from; None for a cause.
    """

    kind: DifferenceKind
    phase: Phase
    call: str
    module: str
    a: Behaviour | None
    b: Behaviour | None
    why: str = ""
    derived: bool = False
    cause: int | None = None

    @property
    def site(self) -> Site | None:
        """The line on side a, unless only b has the call or only b raises."""
        if self.a and not (self.b and self.b.error and not self.a.error):
            return self.a.site
        return self.b.site if self.b else None


@dataclass(slots=True)
class StageComparison:
    """The causes in execution order, then their consequences. `compared` counts the calls on both sides."""

    labels: tuple[str, str]
    differences: list[Difference] = field(default_factory=list)
    compared: int = 0
    notes: list[str] = field(default_factory=list)

    @property
    def causes(self) -> list[Difference]:
        return [difference for difference in self.differences if difference.cause is None]
